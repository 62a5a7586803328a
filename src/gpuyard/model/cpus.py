"""Lists of CPUs as Linux writes them: `0-19,40-59`."""

import re
from collections.abc import Iterable
from itertools import groupby

MAX_CPUS = 16384

_LIST = re.compile(r"[0-9]{1,5}(-[0-9]{1,5})?(,[0-9]{1,5}(-[0-9]{1,5})?)*")


def parse_cpus(text: str) -> tuple[int, ...] | None:
    """The numbers of a list in rising order, or None if `text` is not a list."""
    if len(text) > 6 * MAX_CPUS or not _LIST.fullmatch(text.strip()):
        return None
    mask = 0
    for part in text.split(","):
        first, last = int(part.partition("-")[0]), int(part.rpartition("-")[2])
        if not first <= last < MAX_CPUS:
            return None
        mask |= (2 << last) - (1 << first)
    return cpus_of_mask(mask)


def cpus_of_mask(mask: int) -> tuple[int, ...]:
    """The numbers of the bits that are set."""
    return tuple(cpu for cpu in range(mask.bit_length()) if mask >> cpu & 1)


def format_cpus(cpus: Iterable[int]) -> str:
    """The shortest list of these numbers."""
    runs = groupby(enumerate(sorted(set(cpus))), key=lambda pair: pair[1] - pair[0])
    ranges = ([cpu for _, cpu in run] for _, run in runs)
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in ranges)
