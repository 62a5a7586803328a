"""The part of a keeper that lends: it hands out the job's page, and takes back its memory."""

import math
import socket
import struct
import time
from collections.abc import Collection
from contextlib import ExitStack, suppress

from gpuyard.host.host import Host
from gpuyard.host.leases import Lease, read_leases
from gpuyard.host.socket_names import listen, peer_pid
from gpuyard.model.lease import Holder
from gpuyard.run.keeping.kept_job import KeptJob
from gpuyard.run.keeping.rules import Look
from gpuyard.run.lending.page import Page
from gpuyard.run.parking.agents import Agents
from gpuyard.run.parking.protocol import Verb
from gpuyard.run.parking.room import Calls
from gpuyard.run.request import Grant

BORROWED = struct.Struct("Q")  # what a borrower says: the memory that it would give back
_COUNT_EVERY_S = 1.0
_WITHHOLD_S = 30.0  # after it has lacked memory, in which it may take more


def page_address(job: str | None) -> str:
    """A background job's keeper that connects is sent the page, and borrows until it hangs up."""
    return f"page/{job}"


class Lender:
    """Make its page before the keeper is forked, so that the deputy has the same."""

    def __init__(self, host: Host, lease: Lease, grant: Grant, agents: Agents, page: Page) -> None:
        self._page = page
        self._withholds_until = math.inf
        self._host, self._lease, self._grant, self._agents = host, lease, grant, agents
        self._calls = Calls(host)
        self._borrowed: dict[socket.socket, tuple[Holder, int]] = {}
        self._listeners: list[socket.socket] = []
        self._foreign: frozenset[int] = frozenset()
        self._last, self._has_told = Look(), False
        self._counted: tuple[float, float] | None = None

    @property
    def sockets(self) -> list[socket.socket]:
        """Those that bring news."""
        return [*self._listeners, *self._borrowed, *self._calls.sockets]

    @property
    def due(self) -> float:
        """When to `step` again, if nothing happens."""
        count_at = self._counted[0] + _COUNT_EVERY_S if self._counted else math.inf
        return min(count_at, self._withholds_until)

    def start(self, kept: KeptJob) -> None:
        """In the keeper, or in the deputy that takes over."""
        self._kept = kept
        self._listeners = listen(self._host, page_address(self._lease.job))
        self._agents.show_pages(Verb.LEND, [self._page.to_write])

    def step(self, ready: Collection[int], look: Look | None) -> None:
        """Take in the news on these descriptors and the keeper's look, and do what is due."""
        if look:  # twice, since a borrower that ends has left its lease before the driver's list
            self._foreign, self._last = look.foreign & self._last.foreign, look
        self._calls.hear(ready)
        self._serve(ready)
        lent_bytes = sum(claimed for _, claimed in self._borrowed.values())
        self._page.show(0 if self._grant.soft else lent_bytes, len(self._borrowed))
        now = time.monotonic()
        if not (self._borrowed and self._counted) or now >= self._counted[0] + _COUNT_EVERY_S:
            self._show_busy_share(now)
        if any(report.recalls for report in self._agents.reports.values()):
            self._withholds_until = now + _WITHHOLD_S
        elif now >= self._withholds_until:
            self._withholds_until = math.inf
        unseen = None if self._agents.tell_idleness else self._agents.obstacle
        if self._foreign:
            unseen = f"pid {min(self._foreign)} uses its device without gpuyard's library"
        if unseen and not self._has_told:
            self._has_told = True
            self._kept.act(f"warning: the job lends nothing while its work is unseen: {unseen}.")
        withholds = bool(unseen) or self._withholds_until < math.inf
        if self._lease.terms.withholds != withholds:
            self._kept.publish(withholds=withholds)
            there = read_leases(self._host, with_queue=False).holders(self._grant.device)
            self._calls.keep([one for one in there if one.borrows and withholds], b"way")

    def _show_busy_share(self, now: float) -> None:
        """Under MPS, nothing else tells its work from that of its borrowers."""
        before, share = self._counted, None
        self._counted = (now, self._page.worked_s()) if self._borrowed else None
        if before and self._counted:
            share = round(min(1, max(0, (self._counted[1] - before[1]) / (now - before[0]))), 2)
        if share != self._lease.terms.busy_share:
            self._kept.publish(busy_share=share)

    def _serve(self, ready: Collection[int]) -> None:
        for connection in [one for one in self._borrowed if one.fileno() in ready]:
            try:
                *_, (claimed,) = BORROWED.iter_unpack(connection.recv(4096))
            except (OSError, ValueError, struct.error):
                del self._borrowed[connection]
                connection.close()
            else:
                borrower = self._borrowed[connection][0]
                self._borrowed[connection] = borrower, min(claimed, borrower.memory_bytes or 0)
        for listener in (one for one in self._listeners if one.fileno() in ready):
            with suppress(OSError), ExitStack() as undo:
                connection = undo.enter_context(listener.accept()[0])
                connection.setblocking(False)
                if keeper_of := self._borrower_with_keeper(peer_pid(connection)):
                    socket.send_fds(connection, [b"page"], [self._page.to_read])
                    self._borrowed[connection] = keeper_of, 0
                    undo.pop_all()

    def _borrower_with_keeper(self, pid: int) -> Holder | None:
        """A background job on its device, which is not connected yet."""
        there = read_leases(self._host, with_queue=False).holders(self._grant.device)
        known = {borrower.keeper for borrower, _ in self._borrowed.values()}
        found = (one for one in there if one.background and one.keeper == pid and pid not in known)
        return next(found, None)
