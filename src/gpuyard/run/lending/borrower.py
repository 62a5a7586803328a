"""The part of a background job's keeper that sees when it must give way, and when it may go on."""

import math
import mmap
import os
import signal
import socket
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

from gpuyard.host.host import Host
from gpuyard.host.leases import Lease, Leased, is_stopped, read_leases
from gpuyard.host.tracing import strays_on
from gpuyard.model.gpu import Device
from gpuyard.model.lease import Holder
from gpuyard.run.company import Company
from gpuyard.run.lending.pages import Pages
from gpuyard.run.lending.turns import lenders_on, plan_turn, reason_to_go
from gpuyard.run.parking.agents import Agents
from gpuyard.run.parking.room import Calls
from gpuyard.run.parking.waking import Plan
from gpuyard.run.request import Grant

_LOOK_EVERY_S = 1.0  # for what gives no sign: a process without a lease, or a lender that grows
_LOOK_SOON_S = 0.1
_SETTLE_S = 1.0  # in which the next job in the queue takes a device that has come free
_BEGINNING_S = 60.0  # of its use of CUDA, in which ending it loses little


class Borrower:
    """`device_now` gives the job's device. Once `due`, it looks whether the job `must_go`."""

    def __init__(
        self,
        host: Host,
        lease: Lease,
        grant: Grant,
        agents: Agents,
        device_now: Callable[[], Device | None],
    ) -> None:
        self.calls = Calls(host)
        self.due = 0.0 if lease.terms.has_room else math.inf
        self.must_go: str | None = None
        self.unfit: str | None = None
        self._host, self._lease, self._grant, self._agents = host, lease, grant, agents
        self._device_now, self._pages = device_now, Pages(host, agents)
        self._began = memoryview(mmap.mmap(-1, 8)).cast("d")  # which the deputy shares
        self._foreign: str | None = None
        self._was_refused, self._clear_from = False, -math.inf
        self._continued: list[int] = []
        self._starter_was_stopped = False

    @property
    def sockets(self) -> list[socket.socket]:
        """To its lenders."""
        return self._pages.sockets

    @property
    def is_blind(self) -> bool:
        """Whether the job would not see some lender's work yet."""
        return not self._pages.are_complete

    def take_in(self, foreign: Collection[int]) -> None:
        """The job's processes that lack the library."""
        self._foreign = f"its pid {min(foreign)} lacks gpuyard's library" if foreign else None

    def step(self, ready: Collection[int], is_asked: bool, ending: bool) -> None:
        """Take in the news on these descriptors. A job that is `ending` waits for no lender."""
        now, has_news = time.monotonic(), self._pages.read(ready)
        if not self._began[0] and (self._agents.reports or self._foreign):
            self._began[0] = now
        is_new = self._began[0] and now < self._began[0] + _BEGINNING_S
        self.unfit = (self._agents.obstacle or self._foreign) if is_new else None
        if not self._lease.terms.has_room:
            self.due = math.inf
        elif has_news or is_asked or now >= self.due:
            # Twice, since a job that is just ending has left the leases before the driver's list.
            self.must_go = self._look(ending) and self._look(ending)
        self._pages.offer(0 if self._lease.terms.stays else self._agents.movable_bytes)

    def terms(self, waits: bool, stays: bool) -> dict[str, Any]:
        """What the lease says of a background job. Its room on the host is claimed throughout."""
        pinned = self._agents.movable_bytes - self._agents.unpinned_bytes
        claim = max(0, (self._grant.caps.memory_bytes if self._grant.caps else 0) - pinned)
        terms = {"work_waiting": waits, "stays": stays, "pinning_bytes": claim}
        return terms if self._lease.terms.has_room else terms | {"state": "parked"}

    def reclaim(self, pid: int) -> str | None:
        """Try to get the job its room. Gives the cause if more than its like is in the way."""
        plan, device, now = self._plan(None), None, time.monotonic()
        if not plan.why_not:  # only now is the driver worth asking
            device = self._device_now()
            plan = self._plan(device) if device else Plan("its state is unknown")
        if self._was_refused and not plan.why_not:
            self._clear_from = now
        self._was_refused = bool(plan.why_not)
        self.calls.keep(plan.to_park, b"turn", plan.blockers)
        if device and plan.is_clear and now >= self._clear_from + _SETTLE_S:
            with suppress(Leased):
                self._lease.resume(device, lambda _: self._plan(device).is_clear, pid)
                self.must_go = self._look(ending=False)
        return plan.why_not and f"device {self._grant.device.label}: {plan.why_not}"

    def withdraw(self) -> None:
        """Take back what was asked of others."""
        self.calls.keep()

    def leave_lenders(self) -> None:
        """Once the job is parked."""
        self._was_refused, self.must_go = bool(self.must_go), None
        self._pages.ask(())

    def continue_stopped(self) -> None:
        """A process that is stopped, as by Ctrl-Z, cannot move its memory."""
        self._starter_was_stopped = is_stopped(self._lease.terms.starter or 0)
        self._continued += filter(is_stopped, self._agents.reports)
        self._signal(signal.SIGCONT)

    def stop_again(self) -> None:
        """Unless their user has continued them meanwhile."""
        starter = self._lease.terms.starter or 0
        if self._continued and self._starter_was_stopped == is_stopped(starter):
            self._signal(signal.SIGSTOP)
        self._continued = []

    def _signal(self, number: int) -> None:
        for pid in self._agents.reports.keys() & self._continued:
            with suppress(OSError):
                os.kill(pid, number)

    def _company(self, device: Device | None) -> tuple[Holder, Company]:
        """Without the `device` as it is now, it has no processes."""
        holders = read_leases(self._host, with_queue=False).holders(self._grant.device)
        own = next((one for one in holders if one.job == self._lease.job), Holder())
        if device is None:
            empty = Company(self._grant.device, (), (), self._lease.uid).without_jobs()
            return own, empty._replace(holders=holders)
        return own, Company(device, holders, strays_on(device, holders), self._lease.uid)

    def _plan(self, device: Device | None) -> Plan:
        return plan_turn(*self._company(device))

    def _look(self, ending: bool) -> str | None:
        own, company = self._company(self._device_now())
        silent = self._pages.ask(() if ending else lenders_on(company))
        self.due = time.monotonic() + (_LOOK_EVERY_S if self._pages.are_complete else _LOOK_SOON_S)
        why = reason_to_go(own, company) or (silent and f"no answer from the keeper of {silent}")
        return f"device {company.device.label}: {why}" if why else None
