"""Which signs of a command its own shell acts on, and which are inside quotes or `$(…)`."""

import re
from functools import lru_cache
from typing import NamedTuple

_OPENERS = r"""\\.|\$'|['"`]|[$<>=]\(|\$\{"""
_AT_THE_TOP = re.compile(_OPENERS + r"|\((?=\()")
_IN_BRACKETS = ")", re.compile(_OPENERS + "|[()]")
# For each opener: its closer, and all that means anything before that.
_INSIDE = {
    "'": ("'", re.compile("'")),
    "$'": ("'", re.compile(r"\\.|'")),
    "`": ("`", re.compile(r"\\.|`")),
    '"': ('"', re.compile(r'\\.|["`]|\$[({]')),
    "${": ("}", re.compile(_OPENERS + r"|\}")),
}


class Masked(NamedTuple):
    """`text` is as long as the command. A part that `is_open` at the end is left as it is."""

    text: str
    is_open: bool


@lru_cache(maxsize=4)
def mask(command: str) -> Masked:
    """Each quoted part keeps its first sign, and the rest of it becomes `_`."""
    parts, done, at = [], 0, 0
    opened: list[tuple[str, re.Pattern[str]]] = []
    while found := (opened[-1][1] if opened else _AT_THE_TOP).search(command, at):
        sign, at = found[0], found.end()
        if not opened:
            parts.append(command[done : found.start()])
            done = found.start()
        if opened and sign == opened[-1][0]:
            opened.pop()
        elif sign[0] != "\\":
            opened.append(_INSIDE.get(sign, _IN_BRACKETS))
        if not opened:
            parts.append(command[done].replace("\\", "_").ljust(at - done, "_"))
            done = at
    return Masked("".join(parts) + command[done:], bool(opened))
