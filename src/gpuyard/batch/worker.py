"""The runs on one leased device: starting them under their caps, measuring them, and their ends."""

import marshal
import math
import signal
import socket
import statistics
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import count as numbers
from pathlib import Path
from typing import NamedTuple

import msgspec
import pynvml
from msgspec import Struct

from gpuyard.batch.count import Findings, Footprint
from gpuyard.batch.gauge import RateGauge, SoloGauge, least_cap, reserves
from gpuyard.batch.leasing import Leased
from gpuyard.batch.record import log_tail
from gpuyard.batch.repeats import Attempt, Cause, Ending, cause_of, need_after
from gpuyard.batch.room import Claim, Neighbour, Room, room_for
from gpuyard.batch.started import Started, oom_kills
from gpuyard.driver.node import Node
from gpuyard.host.job import shell_code
from gpuyard.metrics.sampler import Observation
from gpuyard.model.caps import soft_capacity_bytes
from gpuyard.model.errors import GpuyardError
from gpuyard.model.reading import Reading
from gpuyard.model.tell import Tell
from gpuyard.run.keeping.channel import Exited
from gpuyard.run.tally import Counts

_SAME_FAULT_S = 30.0
_RECENT = 16
_HEALTH_EVERY_S = 2.0
_HAD_THE_LIMIT = 0.95


class Began(Struct, tag=True):
    """The events are those of runner.py."""

    run: int
    pid: int


class Lingers(Struct, tag=True):
    """Its shell has ended, but not all of the process group `pid`."""

    run: int
    pid: int


class Ended(Struct, tag=True):
    """`host_bytes` is the peak of its largest process."""

    run: int
    code: int
    seconds: float = 0
    cpu_s: float = 0
    host_bytes: int = 0


class Outcome(NamedTuple):
    """How a run ended. It has a `cause` if it failed, and that need not be its own doing."""

    run: Started
    seconds: float
    ending: Ending
    cause: Cause | None


class Worker:
    """It starts no more runs once it `drains`, and none at all once it is `closed`.

    It `has_had_turn` once a run has ended. `durations_s` are of the latest successes.
    """

    def __init__(
        self, node: Node, leased: Leased, found: Findings, has_library: bool, tell: Tell
    ) -> None:
        self.leased, self.grant, self.found = leased, leased.admission.grant, found
        self.device = self.grant.device
        self.runs: dict[int, Started] = {}
        self.drains = self.closed = self.has_had_turn = False
        self.durations_s: deque[float] = deque(maxlen=_RECENT)
        self._node, self._host, self._is_sick, self._checked = node, node.host, False, -math.inf
        self._has_library, self._tell = has_library, tell
        self._numbers, self._rates, self._faulted = numbers(), RateGauge(), -math.inf
        self._closed_at = math.inf

    @property
    def size_bytes(self) -> int:
        """What it counts as having, whatever a display or a parked job keeps of that."""
        whole = max(0, soft_capacity_bytes(self.device))
        return self.leased.memory_bytes if self.grant.background else whole

    @property
    def can_share(self) -> bool:
        """Whether it can hold several runs, each to its cap."""
        may_join = self._has_library and self.device.gpu.compute_mode != "exclusive"
        return self.leased.memory_bytes > 0 and (self.grant.soft or may_join)

    @property
    def has_time(self) -> bool:
        """Whether the policy's time limit leaves enough for another run."""
        limit_s, deadline = self.leased.admission.limits.time_s, self.leased.admission.deadline
        needed_s = max((limit_s or 0) / 2, 1.5 * max(self.durations_s, default=0))
        return deadline - time.monotonic() >= needed_s

    @property
    def measured(self) -> Started | None:
        """The run that is being measured alone, if one is."""
        return next((run for run in self.runs.values() if run.gauge), None)

    def is_sick(self, every_s: float = _HEALTH_EVERY_S) -> bool:
        """Whether its GPU is lost or needs a reset. It then drains."""
        if not self._is_sick and time.monotonic() >= self._checked + every_s:
            with suppress(GpuyardError, pynvml.NVMLError):
                gpu = self._node.gpu(self.device.gpu.index)
                if why := gpu.lost or gpu.needs_reset:
                    self._is_sick = self.drains = True
                    self._tell(f"warning: device {self.device.label} gets no more runs: {why}.")
            self._checked = time.monotonic()
        return self._is_sick

    def room_for(self, claim: Claim, count: int) -> Room | None:
        """Take what the next run needs from those that have shown that they need less."""
        if not self.runs and self.leased.memory_bytes <= 0:
            return Room(0, None, ())
        runs, now = list(self.runs.values()), time.monotonic()
        half_s = statistics.median(self.durations_s or [math.inf]) / 2
        neighbours = [
            Neighbour(run.cap_bytes, _least_cap(run), now - run.began > half_s) for run in runs
        ]
        if (room := room_for(claim, count, neighbours, self.leased.memory_bytes)) is None:
            return None
        has_grown = False
        for run, cap in zip(runs, room.caps, strict=True):
            if cap < run.cap_bytes:
                run.tally.write(cap_bytes=cap)
                counts = run.tally.read()
                if max(counts.peak_bytes, counts.asking_bytes) > cap:  # before it could see that
                    run.tally.write(cap_bytes=run.cap_bytes)
                    has_grown = True
                else:
                    run.cap_bytes = cap
        room = room if self.grant.soft else room._replace(sm_percent=None)
        return None if has_grown else room

    def start(self, attempt: Attempt, log: Path, count: int, room: Room, measures: bool) -> None:
        """As one of `count`. It `measures` the run if that is alone."""
        number, cap = next(self._numbers), room.memory_bytes
        folder = self.leased.folder / f"{number:x}"
        run = Started(attempt, log, folder, count, cap, cap, oom_kills(self._host))
        run.make_folder()
        if measures and count == 1:
            run.gauge = SoloGauge(run.began)
        for other in self.runs.values():
            other.gauge, other.shared, run.shared = None, True, True
        self.runs[number] = run
        has_all = cap >= self.leased.memory_bytes
        env = run.variables(self.grant, has_all, room.sm_percent, self._has_library)
        order = marshal.dumps((number, run.argv, str(log), env))
        with suppress(OSError):  # the keeper says what became of the runner
            self.leased.channel.send(order, socket.MSG_NOSIGNAL)

    def measure_alone(self, seen: Observation) -> None:
        """Take in a sample of the device."""
        if not ((run := self.measured) and run.gauge):
            return
        sample = run.sample(seen, self.grant.background)
        if run.gauge.is_steady and sample.reading == Reading():  # it has been parked, perhaps
            run.gauge = None
            return
        run.gauge.add(sample)
        if run.gauge.is_steady:
            run.has_worked = True
            is_pool = self._reserves(run, run.tally.read(), sample.memory_bytes)
            self.found = self.found.with_alone(run.gauge.footprint(is_pool))
            run.gauge = None if run.gauge.has_enough else run.gauge

    def measure_together(self) -> None:
        """Take in what the runs have launched."""
        counts = {number: run.tally.read() for number, run in self.runs.items()}
        if len(counts) < 2:
            return
        if any(one.peak_bytes for one in counts.values()):
            self.found = self.found.with_gpu_use()
        rate = self._rates.add(time.monotonic(), {n: one.launches for n, one in counts.items()})
        if rate:
            for run in self.runs.values():
                run.has_worked = True
            if len(counts) == self.runs[max(counts)].count:  # or their shares are for more
                self.found = self.found.with_rate(len(counts), rate)

    def outcomes(self) -> Iterator[Outcome]:
        """Of the runs that have ended since the last call. It passes the keeper's words on."""
        while not self.closed:
            try:
                message = self.leased.channel.recv(1 << 16, socket.MSG_DONTWAIT)
            except BlockingIOError:
                return
            except ConnectionResetError:  # the runner has left an order unread
                continue
            if not message:
                self.close()
            elif not message.startswith(b"{"):
                words = message.decode(errors="replace").removeprefix("gpuyard: ").strip()
                self._tell(f"Device {self.device.label}: {words}")
            elif outcome := self._hear(msgspec.json.decode(message, type=Began | Lingers | Ended)):
                yield outcome

    def cut_short(self, exited: Exited) -> Iterator[Outcome]:
        """Those whose end the runner did not live to tell. The policy's limits bind all at once."""
        limits = self.leased.admission.limits
        limit_s = {"time": limits.time_s, "idle": limits.idle_s}.get(exited.reason or "")
        now = time.monotonic()
        cut_at = min(now, self._closed_at, self.leased.admission.deadline)  # the grace is no work
        while self.runs:
            run = self.runs.pop(number := min(self.runs))
            was_slowed = run.shared and exited.reason != "idle"
            if limit_s:
                run.note(f"ended by the policy's {exited.reason} limit.")
            else:
                run.note(f"ended with all runs on device {self.device.label}.")
            if run.shared and exited.reason == "time":
                self.found = self.found.with_too_many(run.count)
            # No start could have more time than a lease's first.
            came_late = number > 0 and cut_at - run.began < _HAD_THE_LIMIT * (limit_s or 0)
            ending = Ending(exited.code or 1, "", run.cap_bytes)
            yield Outcome(
                run, now - run.began, ending, "limit" if was_slowed or came_late else None
            )

    def close(self) -> None:
        """The runner then ends, and its keeper after it."""
        self.closed = self.drains = True
        self._closed_at = time.monotonic()
        self.leased.channel.close()

    def _hear(self, event: Began | Lingers | Ended) -> Outcome | None:
        run = self.runs[event.run]
        if isinstance(event, Began):
            run.pid = event.pid
        elif isinstance(event, Lingers):
            self._tell(
                f"Line {run.attempt.line.number} has left processes behind, and lasts until they "
                f"end. `kill -- -{event.pid}` ends them."
            )
        else:
            counts = self.runs.pop(event.run).tally.read()
            run.remove_folder()
            self.has_had_turn = True
            return self._outcome(run, event, counts)
        return None

    def _learn_from(self, run: Started, ended: Ended, counts: Counts) -> None:
        peak_bytes = counts.peak_bytes
        if run.gauge and run.gauge.is_steady and self.found.alone:
            peak_bytes = peak_bytes or self.found.alone.memory_bytes
        is_pool = self._reserves(run, counts, peak_bytes)
        if run.gauge and not run.gauge.is_steady:
            cores = ended.cpu_s / ended.seconds
            brief = Footprint(cores, ended.host_bytes, peak_bytes, is_pool)
            brief = brief._replace(kind=run.attempt.line.kind)
            self.found = self.found.with_alone(run.gauge.footprint_of_brief(brief))
        elif peak_bytes:
            self.found = self.found.with_gpu_use()
        if peak_bytes and not is_pool:
            self.found = self.found.with_need(peak_bytes)

    def _outcome(self, run: Started, ended: Ended, counts: Counts) -> Outcome:
        was_killed = ended.code == shell_code(-signal.SIGKILL)
        has_all = run.cap_bytes >= self.leased.memory_bytes
        ending = Ending(
            ended.code,
            log_tail(run.log),
            self.size_bytes if has_all else run.cap_bytes,
            counts.refused_bytes,
            run.shared,
            self.grant.soft,
            near_fault=time.monotonic() < self._faulted + _SAME_FAULT_S,
            killed_for_memory=was_killed and oom_kills(self._host) != run.oom_kills,
            device_is_sick=bool(ended.code) and self.is_sick(every_s=0),
        )
        cause = cause_of(ending)
        if cause == "memory":
            self.found = self.found.with_need(need_after(ending))
        elif cause == "host memory":
            self.found = self.found.with_too_many(run.count)
        elif cause == "fault" and not self.drains:
            # MPS takes no new client until all of those that met the fault have gone.
            self._faulted, self.drains = time.monotonic(), True
        elif not (cause or ended.code):
            self.durations_s.append(ended.seconds)
            self._learn_from(run, ended, counts)
        return Outcome(run, ended.seconds, ending, cause)

    def _reserves(self, run: Started, counts: Counts, peak_bytes: int) -> bool:
        had_all = run.shown_bytes >= self.leased.memory_bytes
        return reserves(counts, peak_bytes, run.shown_bytes, had_all)


def _least_cap(run: Started) -> int | None:
    """None for a run whose cap must stay: only the library can hold it to a lower one."""
    if not run.has_worked or run.attempt.starts:
        return None
    return least_cap(run.tally.read(), run.shown_bytes) or None
