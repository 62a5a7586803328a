"""The rate in one line of a job's output, with tqdm's bars in all their forms."""

import math
import re
from typing import NamedTuple

_NUMBER = re.compile(r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d*)?(?:[eE][-+]?\d+)?|\.\d+")
_LAST_NUMBER = re.compile(rf"(?:{_NUMBER.pattern})(?= ?$)")
_TIME_A_STEP = re.compile(r" ?(s|sec|ms|us|µs) ?/ ?(?!s\b|sec\b)[a-zA-Z]")  # as in 12ms/step
_SECONDS = {"s": 1, "sec": 1, "ms": 1e-3, "us": 1e-6, "µs": 1e-6}
# In `42/100 [00:02<00:03, 19.93it/s]`. Under one a second, tqdm turns it round: `1.30s/it`.
_TQDM = re.compile(
    r"\[[\d:]+(?:<[\d:?]+)?, *(?P<figure>(?P<number>\d+(?:\.\d+)?)"
    r"(?:(?P<unit>[^,/\]]+)/s|k?s/(?P<slow_unit>[^,\]]+)))[,\]]"
)
_SCALED_COUNT = re.compile(r"\d[kMG](?:/\S+|\D*) \[")  # with unit_scale: `1.20k/10.0k [`
_PREFIXES = {"k": 1e3, "M": 1e6, "G": 1e9}


class PrintedRate(NamedTuple):
    """`bar` tells one progress bar from another, and is empty for any other line."""

    rate: float
    bar: str = ""


def rate_in(line: str, pattern: re.Pattern[str]) -> PrintedRate | None:
    """A bar is read as if it said `19.93 it/s`, or `19.93it/s`, whichever form it is in."""
    spellings, name = [line], ""
    if (bar := _TQDM.search(line)) and float(bar["number"]):
        rate, unit = _rate_of(bar)
        before, after = line[: bar.start("figure")], line[bar.end("figure") :]
        spellings[:0] = [f"{before}{rate:.8f}{space}{unit}/s{after}" for space in (" ", "")]
        name = _name_of(line[: bar.start()])
    rates = (_matched(spelling, pattern) for spelling in spellings)
    return next((PrintedRate(rate, name) for rate in rates if 0 < rate < math.inf), None)


def _rate_of(bar: re.Match[str]) -> tuple[float, str]:
    number, unit = float(bar["number"]), bar["unit"]
    if unit is None:
        return 1 / number, bar["slow_unit"].strip()
    if unit[0] in _PREFIXES and _SCALED_COUNT.search(bar.string):
        return number * _PREFIXES[unit[0]], unit[1:].strip()
    return number, unit.strip()


def _name_of(head: str) -> str:
    """Its title's first word, without an epoch's number, and its total."""
    title, total = re.match(r"\s*([A-Za-z]*)", head), re.search(r"/(\S+) $", head)
    return f"{title[1] if title else ''}/{total[1] if total else ''}"


def _matched(line: str, pattern: re.Pattern[str]) -> float:
    """By the number in the first group, in the whole match, or just before it. Else 0."""
    if not (match := pattern.search(line)):
        return 0
    group = next((at for at, text in enumerate(match.groups(), 1) if text), 0)
    start, end = match.span(group)
    number = _NUMBER.search(line, start, end) or _LAST_NUMBER.search(line, 0, start)
    if not number:
        return 0
    value = float(number[0].replace(",", ""))
    if value and (time := _TIME_A_STEP.match(line, number.end())):
        return 1 / (value * _SECONDS[time[1]])
    return value
