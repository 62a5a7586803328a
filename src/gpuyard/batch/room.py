"""The caps of the next run on a device. All of it is pure.

The memory caps never add up to more than there is, so no run can take another's. The shares of
the SMs add up to twice the device, so that one run's pauses are not lost to the rest.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

_SM_PERCENT_IN_ALL = 200


class Neighbour(NamedTuple):
    """A run that is under way. Once its `least_bytes` is known, its cap may be lowered to that."""

    cap_bytes: int
    least_bytes: int | None
    ends_soon: bool


class Room(NamedTuple):
    """For the new run. `caps` are what its neighbours must first be lowered to."""

    memory_bytes: int
    sm_percent: int | None
    caps: Sequence[int]


class Claim(NamedTuple):
    """The next run, with so many `behind` it. It has `least_bytes` or more, or `exactly` that."""

    least_bytes: int
    exactly: bool
    behind: int


def room_for(
    claim: Claim, count: int, neighbours: Sequence[Neighbour], memory_bytes: int
) -> Room | None:
    """None while the device has too little left, or has its `count` of runs."""
    if len(neighbours) >= count:
        return None
    share = memory_bytes // min(count, len(neighbours) + 1 + claim.behind)
    caps = [
        one.cap_bytes
        if one.least_bytes is None
        else min(one.cap_bytes, max(share, one.least_bytes))
        for one in neighbours
    ]
    free = memory_bytes - sum(caps)
    least = min(claim.least_bytes or memory_bytes // count, memory_bytes)
    if free < least:
        return None
    cap = least if claim.exactly else min(free, max(share, least)) if claim.behind else free
    company = min(count, 1 + claim.behind + sum(not one.ends_soon for one in neighbours))
    percent = math.ceil(_SM_PERCENT_IN_ALL / min(company, memory_bytes // least))
    return Room(cap, percent if claim.behind and percent < 100 else None, caps)
