"""Making room, by having jobs parked before their time."""

import select
import socket
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import ExitStack, suppress

from gpuyard.host.host import Host
from gpuyard.host.leases import address_of
from gpuyard.host.socket_names import connect
from gpuyard.model.lease import Holder
from gpuyard.run.choice import NodeState, Turn, choose
from gpuyard.run.fairness.busy import Busy
from gpuyard.run.parking.protocol import Ask
from gpuyard.run.request import Grant, OfExisting

MOST_ANSWER_S = 120.0  # a first parking pins its host memory at about 4 GiB a second


def in_order_of_parking(holders: Iterable[Holder], also_working: bool) -> list[Holder]:
    """Of those that allow it, the longest idle first; then those whose turn began first."""
    able = [one for one in holders if one.yields and one.has_room]
    idle = sorted((one for one in able if one.idle_since), key=lambda one: one.idle_since or 0)
    working = sorted((one for one in able if not one.idle_since), key=lambda one: one.woke or 0)
    return idle + working if also_working else idle


def enough_of(order: Sequence[Holder], serves: Callable[[Sequence[Holder]], bool]) -> list[Holder]:
    """The first ones whose parking `serves`, without any that it can do without; or none."""
    if not order or not serves(order):
        return []
    starts = (list(order[:count]) for count in range(1, len(order) + 1))
    chosen = next(filter(serves, starts))
    for one in reversed(chosen[:-1]):
        if serves(others := [other for other in chosen if other != one]):
            chosen = others
    return chosen


def choose_making_room(
    request: OfExisting,
    offers: Sequence[Grant],
    now: NodeState,
    turn: Turn,
    refused: Collection[str | None] = (),
) -> tuple[list[Grant], list[Holder]]:
    """As `choose`, and the jobs to park first. Those with an id in `refused` have said no."""

    def after(parked: Sequence[Holder]) -> list[Grant]:
        leases = now.leases.with_parked(parked)
        companies = {
            label: company._replace(holders=leases.holders(company.device))
            for label, company in now.companies.items()
        }
        with suppress(Busy):
            return choose(request, offers, now._replace(leases=leases, companies=companies), turn)
        return []

    try:
        return choose(request, offers, now, turn), []
    except Busy:
        idle = in_order_of_parking(now.leases.all_holders, also_working=False)
        able = [one for one in idle if one.job not in refused and one not in turn.parents]
        if parked := enough_of(able, lambda some: bool(after(some))):
            return after(parked), parked
        raise


def ask(host: Host, holder: Holder, what: Ask) -> socket.socket | None:
    """The wish stands while this is open. Its keeper hangs up once it has parked, or will not."""
    if connection := connect(host, address_of(holder)):
        with suppress(OSError):
            connection.send(what, socket.MSG_NOSIGNAL)
    return connection


def have_parked(host: Host, holders: Iterable[Holder], limit_s: float) -> None:
    """Ask these, and wait for their answers."""
    deadline = time.monotonic() + limit_s
    with ExitStack() as stack:
        asked = filter(None, (ask(host, holder, b"room") for holder in holders))
        for connection in list(map(stack.enter_context, asked)):
            hangup = select.poll()
            hangup.register(connection, select.POLLHUP)
            hangup.poll(1000 * max(0, deadline - time.monotonic()))
