"""The part of a keeper that parks its job and wakes it: it observes, and acts on `rules.py`."""

import math
import mmap
import socket
import struct
import time
from collections.abc import Callable, Collection
from typing import Any

import pynvml

from gpuyard.driver.node import Node
from gpuyard.host.leases import Lease, is_stopped, read_leases
from gpuyard.model.errors import GpuyardError
from gpuyard.model.units import GIB, format_size
from gpuyard.run.fairness.policy import Limits
from gpuyard.run.keeping.kept_job import KeptJob
from gpuyard.run.keeping.rules import Look
from gpuyard.run.lending.borrower import Borrower
from gpuyard.run.parking import rules
from gpuyard.run.parking.agents import Agents
from gpuyard.run.parking.askers import Askers
from gpuyard.run.parking.host_memory import lack_of_host_memory
from gpuyard.run.parking.notebooks import tell_cells
from gpuyard.run.parking.protocol import Verb
from gpuyard.run.parking.rules import Parking, ParkRules, Seen, Step
from gpuyard.run.parking.waking import Need, Waker
from gpuyard.run.request import Grant

_CONTEXT_BYTES = GIB  # at most, where the driver does not say
_MEMO = struct.Struct("?Q")  # for the deputy: whether the job is parked, and what it keeps
_MOST_KEPT_BYTES = 3 * GIB  # for each process, with its context
_MOST_PIDS = 64
_STOPPED_POLL_S = 0.5
_RECONNECT_S = 0.5  # in which the job's processes find a deputy that has taken over
_CLOCKS_APART_S = time.time() - time.monotonic()


class Parker:
    """Make it before the keeper is forked. `look` gives the job on its device now.

    A background job has a `borrower`, which says when it must go, and takes the waker's place.
    """

    def __init__(
        self,
        node: Node,
        lease: Lease,
        grant: Grant,
        limits: Limits,
        own_rules: ParkRules,
        agents: Agents,
        look: Callable[[], Look],
        borrower: Borrower | None,
    ) -> None:
        self.rules = own_rules
        self._node, self._lease, self._grant, self._limits = node, lease, grant, limits
        self._agents, self._look, self._borrower = agents, look, borrower
        self._askers, self._waker = Askers(node.host, lease.job), borrower or Waker(node, lease)
        self._memo = mmap.mmap(-1, _MEMO.size)
        self._remember()
        self._last = Look()
        self._failure: str | None = None
        self._no_room: str | None = None
        self._stirred = self._has_looked = False
        self._stepped = 0.0

    @property
    def sockets(self) -> list[socket.socket]:
        """Those that bring news."""
        lenders = self._borrower.sockets if self._borrower else []
        return [*self._askers.sockets, *self._waker.calls.sockets, *lenders]

    @property
    def unfit(self) -> str | None:
        """Why a background job that has only just begun could never give way, if so."""
        return self._borrower.unfit if self._borrower else None

    @property
    def shows_idleness(self) -> bool:
        """Whether it tells the lease of each change, which others need to choose whom to ask."""
        return self.rules.yields and self._agents.tell_idleness and not self._last.foreign

    def start(self, kept: KeptJob) -> None:
        """In the keeper, or in the deputy that takes over."""
        self._kept, now = kept, time.monotonic()
        parked, kept_bytes = _MEMO.unpack(self._memo[:])
        self._state = Parking(now, now, "parked" if parked else "running")
        if self._borrower and not parked:  # or it could be taken for parked, with no process moved
            self._state = self._state._replace(due=now + _RECONNECT_S)
        if parked:
            kept.publish(state="parked", kept_bytes=kept_bytes)
        else:
            if not self._lease.terms.has_room:  # a deputy has the terms on which the job began
                kept.publish(state="running", kept_bytes=None)
            self._askers.open()

    def wake_at(self) -> float:
        """When to `step` again, if nothing happens."""
        again = self._stepped + _STOPPED_POLL_S if self._agents.are_awaited else math.inf
        again = min(again, self._borrower.due if self._borrower else math.inf)
        return min(again, rules.wake_at(self._state, self.rules, self._stepped))

    def take_in(self, look: Look) -> Look:
        """A look that the keeper has had. A job that is parked in time is excused for idleness."""
        if self._borrower:
            self._borrower.take_in(look.foreign & self._last.foreign)
        self._last, terms = look, self._lease.terms
        if not terms.has_room and look.memory_bytes not in (None, terms.kept_bytes):
            self._publish(kept_bytes=look.memory_bytes)
        in_time = self.rules.after_s <= (self._limits.idle_s or 0)
        stays = self._obstacle() or (self._state.told and self._state.phase != "parking")
        return look._replace(excused=not terms.has_room or (in_time and not stays))

    def step(self, ready: Collection[int], ending: bool) -> None:
        """Take in the news on these descriptors, and do what is due."""
        self._askers.read(ready)
        self._stirred = self._waker.calls.hear(ready)
        if self._borrower:
            self._borrower.step(ready, b"way" in self._askers.asks, ending)
        while True:
            seen, before, self._stepped = self._seen(ending), self._state, time.monotonic()
            self._state, actions = rules.decide(before, seen, self.rules, self._stepped)
            self._stirred = False
            for action in actions:
                self._act(action, seen)
            if not actions and self._state == before:
                break
        if self._borrower and self._state.phase != "parking":
            self._borrower.stop_again()
        self._show(seen)

    def _seen(self, ending: bool) -> Seen:
        reports, moving = self._agents.reports.values(), self._agents.are_at_it
        if self._state.phase == "parking" and not (moving or self._has_looked or self._failure):
            self._last, self._has_looked = self._look(), True
            self._failure = self._why_not_parked()
        # Work that the library does not see cannot ask for the room, so its being there does.
        unseen = bool(self._last.foreign or self._last.unseen_work)
        return Seen(
            busy=self._last.unseen_work or any(report.busy for report in reports),
            waits=self._agents.want_to_go_on or (unseen and not self._lease.terms.has_room),
            uses_cuda=bool(reports),
            moving=moving,
            results=self._agents.failures,
            obstacle=self._obstacle(),
            failure=self._failure,
            asks=self._askers.asks,
            has_room=self._lease.terms.has_room,
            no_room=self._no_room,
            stirred=self._stirred,
            ending=ending,
            host_bytes=self._agents.movable_bytes,
            awaits_others=bool(
                self._waker.calls.sockets or (self._borrower and self._borrower.is_blind)
            ),
            must_go=self._borrower.must_go if self._borrower else None,
            unpinned=bool(self._agents.unpinned_bytes),
        )

    def _obstacle(self) -> str | None:
        if self._grant.device.gpu.compute_mode == "exclusive":
            return "its GPU's compute mode is exclusive, so no other job could use it"
        if self._last.foreign:
            return f"pid {min(self._last.foreign)} uses its device without gpuyard's library"
        return self._agents.obstacle

    def _why_not_parked(self) -> str | None:
        """By the driver's word, after its processes have answered."""
        kept_bytes = 0 if self._agents.failures else self._last.memory_bytes or 0
        if kept_bytes > _MOST_KEPT_BYTES * max(1, self._last.processes) and not self._last.foreign:
            return f"too much of its memory cannot move: {format_size(kept_bytes)} would stay"
        return self._stopped() or (self._obstacle() if self._last.foreign else None)

    def _act(self, action: rules.Action, seen: Seen) -> None:
        if action in (Verb.PARK, Verb.PARK_IF_IDLE):
            self._has_looked, self._agents.failures = False, []
            if self._borrower:
                self._borrower.continue_stopped()
            self._failure = self._stopped() or self._lack_of_host_memory()
            if self._failure:
                return
        if action is Verb.PIN and self._lack_of_host_memory():
            return
        if isinstance(action, Verb):
            self._agents.order(action)
        elif action is Step.GIVE_BACK:
            self._give_back()
        elif action is Step.RECLAIM:
            self._reclaim()
        elif action is Step.WITHDRAW:
            self._waker.withdraw()
        elif action is Step.REFUSE:
            self._show(seen)  # first, or they would ask again
            self._askers.hang_up(b"room")
            if not rules.can_yield(self._state, seen, self.rules, self._stepped):
                self._askers.hang_up(b"turn")
        elif action is Step.STAY:
            self._show(seen)
            self._askers.hang_up(b"way")
        elif action is Step.STIR:
            self._askers.hang_up(None)
        else:
            self._kept.act(action)
            if action.startswith(rules.WAITS):
                tell_cells(self._agents.reports, f"gpuyard: {action}\n")

    def _stopped(self) -> str | None:
        stopped = next(filter(is_stopped, self._agents.reports), None)
        return None if stopped is None else f"its pid {stopped} is stopped"

    def _lack_of_host_memory(self) -> str | None:
        """Each keeper says what it will take before it looks, so that two cannot take the same."""
        needed = self._agents.bytes_to_pin
        if not needed or (self._borrower and not self._agents.unpinned_bytes):
            return None
        if needed > self._lease.terms.pinning_bytes:
            self._publish(pinning_bytes=needed)
        holders = read_leases(self._node.host, with_queue=False).all_holders
        others = [holder for holder in holders if holder.job != self._lease.job]
        return lack_of_host_memory(self._node.host, needed, others, self._agents.reports)

    def _give_back(self) -> None:
        reports, kept_bytes = self._agents.reports.values(), self._last.memory_bytes
        if kept_bytes is None:
            kept_bytes = sum(_CONTEXT_BYTES + report.fixed_bytes for report in reports)
        host_bytes = self._agents.movable_bytes
        self._publish(state="parked", kept_bytes=kept_bytes, host_bytes=host_bytes, yields=False)
        self._askers.close()
        if self._borrower:
            self._borrower.leave_lenders()

    def _reclaim(self) -> None:
        terms, lease = self._lease.terms, self._lease
        least_bytes = self._agents.movable_bytes + (terms.kept_bytes or 0)
        quota = None if terms.keeps_room else self._limits.gpus  # or it counts all along
        need = Need(lease.job, lease.uid, self._grant, least_bytes, quota, self.rules.yields, terms)
        shown = (terms.starter if terms.detached else None) or self._kept.pid
        try:
            if isinstance(self._waker, Borrower):
                self._no_room = self._waker.reclaim(self._kept.pid)
            else:
                self._no_room = self._waker.reclaim(need, self._kept.pid, shown)
        except (GpuyardError, OSError, pynvml.NVMLError) as error:
            self._no_room = str(error).rstrip(".")
        if lease.terms.has_room:
            self._remember()
            self._askers.open()

    def _show(self, seen: Seen) -> None:
        """Have the lease say how things stand."""
        state, terms = self._state, self._lease.terms
        in_place = state.phase == "waking" and state.why
        shown = {"parked": "parked", "waiting": "waking", "waking": "waking"}.get(state.phase)
        now: dict[str, Any] = {
            "state": "running" if in_place or not shown else shown,
            "pids": tuple(sorted(self._agents.reports)[:_MOST_PIDS]),
            "yields": rules.can_yield(state, seen, self.rules, self._stepped),
            "pinning_bytes": terms.pinning_bytes if state.phase == "parking" else 0,
            "host_bytes": 0 if terms.has_room and (in_place or not shown) else seen.host_bytes,
        }
        if self.shows_idleness:
            idle_since = None if state.idle_from is None else _wall(state.idle_from)
            now |= {"working": seen.busy, "idle_since": idle_since}
        if self.rules.yields and terms.has_room:
            now["woke"] = _wall(state.turn_from)
        if self._borrower:
            stays = terms.has_room and rules.must_stay(state, seen, self._stepped)
            now |= self._borrower.terms(state.phase == "waiting", stays)
        if any(getattr(terms, name) != value for name, value in now.items()):
            self._publish(**now)

    def _publish(self, **terms: Any) -> None:
        self._kept.publish(**terms)
        self._remember()

    def _remember(self) -> None:
        terms = self._lease.terms
        self._memo[:] = _MEMO.pack(not terms.has_room, terms.kept_bytes or 0)


def _wall(moment: float) -> float:
    return round(moment + _CLOCKS_APART_S, 3)
