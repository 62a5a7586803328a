"""Billing a job that has reserved little, and can use all, for no less than it did."""

from collections import defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from gpuyard.usage.period import Holding


def at_least_their_work(holdings: Sequence[Holding]) -> list[Holding]:
    """With each `part` raised where the work on that device and day was more.

    Jobs whose work cannot be told apart are judged together, and divide what they fall short.
    """
    pools: dict[object, list[Holding]] = defaultdict(list)
    for number, one in enumerate(holdings):
        whose = {"job": number, "user": one.users, "device": None}[one.known_for]
        pools[one.node, one.info.device, one.day, whose].append(one)
    billed = []
    for pool in pools.values():
        beyond = list(map(_hours_beyond_its_part, pool))
        short, over = sum(beyond), sum(hours for hours in beyond if hours > 0)
        billed += [
            replace(one, part=one.part + hours * short / over / one.hours)
            if short > 0 and hours > 0
            else one
            for one, hours in zip(pool, beyond, strict=True)
        ]
    return billed


def _hours_beyond_its_part(one: Holding) -> float:
    if one.mean.sm_active is not None:
        return one.measured_hours * (min(1, one.mean.sm_active * one.credit) - one.part)
    # With no counters, time busy stands in. A cap on SMs would make that too much.
    busy = (one.mean.gpu_util or 0) * one.credit if one.run and one.run.uncapped else 0
    return one.hours * (busy - one.part)
