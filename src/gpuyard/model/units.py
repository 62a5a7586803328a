"""Sizes and durations, as people type and read them."""

import re

from gpuyard.model.errors import BadInput

MIB = 1 << 20
GIB = 1 << 30

_NUMBER = r"(\d{1,15}(?:\.\d{0,15})?|\.\d{1,15})"
_SIZE = re.compile(rf"{_NUMBER}\s*([kmgt])(i?)(b?)", re.IGNORECASE)
_DURATION = re.compile(rf"{_NUMBER}\s*(ms|s|min|m|h|d|w|)", re.IGNORECASE)
_SECONDS = {"ms": 0.001, "": 1, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400, "w": 604800}


def parse_size(text: str) -> int:
    """Bytes in `5GiB`, `5 GB` or `512M`. Only `GB` and its kin are decimal; `G` is `GiB`."""
    match = _SIZE.fullmatch(text.strip())
    if not match or not float(match[1]):
        raise BadInput(f"{text!r} is not a size. Give a number and a unit, such as 5GiB or 512M.")
    base: int = 1000 if match[4] and not match[3] else 1024
    return round(float(match[1]) * int(base ** ("kmgt".index(match[2].lower()) + 1)))


def parse_duration(text: str) -> float:
    """Seconds in `90`, `500ms`, `10m` or `7d`."""
    match = _DURATION.fullmatch(text.strip())
    if not match:
        raise BadInput(f"{text!r} is not a duration. Give seconds, or 500ms, 10m, 2h or 7d.")
    return float(match[1]) * _SECONDS[match[2].lower()]


def parse_time_limit(text: str) -> float:
    """A duration after which something is ended or deleted. Such a one needs its unit."""
    match = _DURATION.fullmatch(text.strip())
    if not match:
        raise BadInput(f"{text!r} is not a duration. Give such as 30s, 10m, 2h or 7d.")
    if not match[2] and float(match[1]):
        number = match[1]
        raise BadInput(f"{number} has no unit. Write {number}s, {number}m, {number}h or {number}d.")
    return parse_duration(text)


def parse_park_after(text: str) -> float:
    """A duration with its unit, or infinity for `never`."""
    if text.strip().lower() == "never":
        return float("inf")
    try:
        seconds = parse_time_limit(text)
    except BadInput as error:
        raise BadInput(f"{error} To keep the job on its GPU, write never.") from None
    if seconds < 0.1:
        raise BadInput("give 0.1s or more; or never, to keep the job on its GPU.")
    return seconds


def format_size(size_bytes: float) -> str:
    """`9.8 GiB`, `512 MiB`."""
    for unit, scale in (("TiB", 1 << 40), ("GiB", GIB)):
        if size_bytes >= scale:
            return f"{size_bytes / scale:.1f} {unit}"
    for unit, scale in (("MiB", MIB), ("KiB", 1 << 10)):
        if size_bytes >= scale:
            return f"{size_bytes / scale:.0f} {unit}"
    return f"{size_bytes:.0f} B"


def format_duration(seconds: float) -> str:
    """`4.2 s`, `12 min`, `3 h`."""
    for unit, scale in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * scale:
            return f"{seconds / scale:.0f} {unit}"
    return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"


def format_percent(ratio: float | None) -> str:
    """`19%`; small activity keeps a decimal so that it never reads as none; unknown is `?`."""
    if ratio is None:
        return "?"
    return f"{max(ratio, 0.001):.1%}" if 0.00005 <= ratio < 0.0095 else f"{ratio:.0%}"


def format_watts(power_w: float | None) -> str:
    """`141 W`."""
    return "?" if power_w is None else f"{power_w:.0f} W"


def counted(count: int, noun: str) -> str:
    """`1 GPU`, `3 GPUs`."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
