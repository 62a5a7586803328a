"""Making room, by having jobs parked before their time."""

import select
import socket
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import ExitStack, suppress

from gpuyard.host.host import Host
from gpuyard.host.leases import address_of
from gpuyard.host.socket_names import connect
from gpuyard.model.lease import Holder, Waiter
from gpuyard.run.choice import NodeState, Turn, choose
from gpuyard.run.fairness.busy import Busy
from gpuyard.run.parking.protocol import Ask
from gpuyard.run.request import Grant, OfExisting

MOST_ANSWER_S = 120.0  # a first parking pins its host memory at about 4 GiB a second


def in_order_of_parking(holders: Iterable[Holder], also_working: bool) -> list[Holder]:
    """Of those that allow it, the longest idle first; then those whose turn began first."""
    able = [one for one in holders if one.yields and one.is_present]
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
        order = in_order_of_parking(now.leases.all_holders, also_working=True)
        # A replica's plan has given it room that others of its file may be working in.
        order = [
            h for h in order if h.idle_since or (h.soft and h.is_of(turn.uid, turn.terms.project))
        ]
        able = [one for one in order if one.job not in refused and one not in turn.parents]
        if parked := enough_of(able, lambda some: bool(after(some))):
            return after(parked), parked
        raise


def ask(host: Host, holder: Holder, what: Ask) -> socket.socket | None:
    """The wish stands while this is open. Its keeper hangs up once it has parked, or will not."""
    if connection := connect(host, address_of(holder)):
        with suppress(OSError):
            connection.send(what, socket.MSG_NOSIGNAL)
    return connection


class Calls:
    """A keeper's connections to those that it asks or waits for. They answer by hanging up."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._open: dict[tuple[str, Ask | None], socket.socket] = {}

    @property
    def sockets(self) -> list[socket.socket]:
        """Those that are unanswered."""
        return list(self._open.values())

    def hear(self, ready: Collection[int]) -> bool:
        """Whether any has hung up."""
        gone = [key for key, connection in self._open.items() if connection.fileno() in ready]
        for key in gone:
            self._open.pop(key).close()
        return bool(gone)

    def keep(
        self,
        asked: Iterable[Holder] = (),
        what: Ask = b"room",
        awaited: Iterable[Holder | Waiter] = (),
    ) -> None:
        """To these, and no others."""
        wishes: dict[tuple[str, Ask | None], Holder] = {(address_of(h), what): h for h in asked}
        wanted = wishes.keys() | {(address_of(one), None) for one in awaited}
        for key in self._open.keys() - wanted:
            self._open.pop(key).close()
        for key in wanted - self._open.keys():
            holder = wishes.get(key)
            if made := ask(self._host, holder, what) if holder else connect(self._host, key[0]):
                self._open[key] = made


def have_parked(
    host: Host, holders: Iterable[Holder], limit_s: float, what: Ask = b"room"
) -> list[Holder]:
    """Ask these, and wait for their answers. Gives those that could be reached."""
    deadline = time.monotonic() + limit_s
    with ExitStack() as stack:
        asked = {one: made for one in holders if (made := ask(host, one, what))}
        for connection in list(map(stack.enter_context, asked.values())):
            hangup = select.poll()
            hangup.register(connection, select.POLLHUP)
            hangup.poll(1000 * max(0, deadline - time.monotonic()))
    return list(asked)
