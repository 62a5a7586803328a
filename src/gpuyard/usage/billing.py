"""Billing a job that has reserved little, and can use all, for no less than it did.

The floor is the time in which its kernels ran. In a history that does not say which jobs had a cap
on SMs, it is the job's SM-hours.
"""

from collections import defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from gpuyard.profile.verdict import busy_share
from gpuyard.usage.period import Holding


def at_least_their_work(holdings: Sequence[Holding]) -> list[Holding]:
    """With each `part` raised where the work on that device and day was more.

    Jobs whose work cannot be told apart are judged together, and divide what they fall short.
    Nobody pays for what may be the work of a background job.
    """
    pools: dict[object, list[Holding]] = defaultdict(list)
    for number, one in enumerate(holdings):
        whose = {"job": number, "user": one.users, "device": None}[one.known_for]
        pools[one.node, one.info.device, one.day, whose].append(one)
    billed = []
    for pool in pools.values():
        if any(one.run and one.run.background for one in pool):
            billed += pool
            continue
        by_time = all(one.run and one.run.uncapped for one in pool)
        beyond = [_hours_beyond_its_part(one, by_time) for one in pool]
        short, over = sum(beyond), sum(hours for hours in beyond if hours > 0)
        billed += [
            replace(one, part=one.part + hours * short / over / one.hours)
            if short > 0 and hours > 0
            else one
            for one, hours in zip(pool, beyond, strict=True)
        ]
    return billed


def _hours_beyond_its_part(one: Holding, by_time: bool) -> float:
    """A job with no cap on SMs has the whole device while its kernels run, however narrow."""
    busy = busy_share(one.mean) if by_time else None
    if busy is None and one.mean.sm_active is None:
        return 0
    busy_credit = one.credit if one.busy_credit is None else one.busy_credit
    share = min(1, max((busy or 0) * busy_credit, (one.mean.sm_active or 0) * one.credit))
    return (one.measured_hours or one.hours) * (share - one.part)
