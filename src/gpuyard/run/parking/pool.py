"""Replicas of one file that are parked when idle, and so can share one room on a GPU."""

from collections.abc import Sequence
from contextlib import suppress

from gpuyard.run.choice import NodeState, Turn, choose
from gpuyard.run.fairness.busy import Busy
from gpuyard.run.request import Grant, Soft


def with_pool_parked(now: NodeState, turn: Turn) -> NodeState | None:
    """The node once those of the job's own file are parked; None if it has none there."""
    pools = {label: one.pool_of(turn.terms.project) for label, one in now.companies.items()}
    companies = {label: one.with_parked(pools[label]) for label, one in now.companies.items()}
    return now._replace(companies=companies) if any(pools.values()) else None


def turn_in_pool(
    request: Soft, offers: Sequence[Grant], now: NodeState, turn: Turn
) -> Grant | None:
    """For one more of them, where the others have the room: it starts parked, and wakes in turn."""
    if not turn.terms.parks or (then := with_pool_parked(now, turn)) is None:
        return None
    for state in (now, then):
        with suppress(Busy):
            return choose(request, offers, state, turn)[0]._replace(awaits_turn=state is then)
    return None
