"""`batch`: lease devices, keep them as full as pays, and record each run as it ends."""

import math
import os
import select
import signal
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field

from gpuyard.batch.backlog import Backlog
from gpuyard.batch.count import HEADROOM, Choice, Findings, Supply, choose_count
from gpuyard.batch.gauge import SAMPLE_EVERY_S
from gpuyard.batch.leasing import Leased, Leaser
from gpuyard.batch.progress import Progress
from gpuyard.batch.record import Record, Result
from gpuyard.batch.repeats import repeat_of
from gpuyard.batch.room import Claim
from gpuyard.batch.watching import DeviceWatch
from gpuyard.batch.worker import Outcome, Worker
from gpuyard.host.leases import read_leases
from gpuyard.host.marker import change_under_way
from gpuyard.host.memory import spare_memory
from gpuyard.host.signals import signals_as_interrupts, stops_to_poll
from gpuyard.model.errors import GpuyardError
from gpuyard.model.gpu import Device
from gpuyard.model.lease import Waiter

_TICK_S = 1.0
_MORE_DEVICES_EVERY_S = 10.0
_BORROWED_HEADROOM = 2  # above a run's peak


@dataclass(frozen=True, kw_only=True)
class Options:
    """`jobs` is for each device, and `mem` for each run."""

    gpus: int | None = None
    jobs: int | None = None
    mem: int | None = None
    background: bool = False
    sim: str | None = None


@dataclass
class Upshot:
    """The `results` by line number, and the last `choices` by device.

    A batch `was_stopped` by a `signal` or a cancel. An `error` keeps further runs from starting.
    """

    results: dict[int, Result] = field(default_factory=dict)
    choices: dict[str, Choice] = field(default_factory=dict)
    was_stopped: bool = False
    signal: int | None = None
    error: GpuyardError | None = None


class Batch:
    """One loop, which sleeps until a run ends or a sample is due."""

    def __init__(
        self, leaser: Leaser, backlog: Backlog, record: Record, options: Options, progress: Progress
    ) -> None:
        self._leaser, self._backlog, self._record = leaser, backlog, record
        self._options, self._progress = options, progress
        self._node, self._tell = leaser.node, progress.tell
        self._is_single = len(backlog) + len(backlog.held_back) == 1
        self._upshot, self._watch = Upshot(), DeviceWatch(leaser.node)
        self._workers: list[Worker] = []
        self._found: dict[str, Findings] = {}
        self._host_spare = spare_memory(leaser.node.host, [os.getpid()])
        self._more_devices_at = self._measure_at = 0.0

    def run(self) -> Upshot:
        """Whatever ends it, its runs are ended too."""
        with stops_to_poll() as (wake, stops), closing(self._watch):
            try:
                self._loop(wake, stops)
            finally:
                self._end_all()
        return self._upshot

    @property
    def _waiting(self) -> int:
        return 0 if self._upshot.error else len(self._backlog)

    def _loop(self, wake: int, stops: Sequence[int]) -> None:
        while (self._waiting or self._workers) and not (stops or self._upshot.was_stopped):
            try:
                self._lease_another()
                self._fill_all()
            except KeyboardInterrupt as stop:
                stops = stop.args or [signal.SIGINT]
            except (GpuyardError, OSError) as error:
                self._halt(error)
            self._progress.show(self._workers, self._waiting + len(self._backlog.held_back))
            self._await_news(wake)
            is_running = any(worker.runs for worker in self._workers)
            if self._backlog.held_back and not (len(self._backlog) or is_running):
                self._pass_a_wait()
            self._measure()
        if stops:
            self._upshot.was_stopped, self._upshot.signal = True, stops[0]

    def _pass_a_wait(self) -> None:
        """Another program may read what a failed run did not write, and --resume would skip it."""
        if self._backlog.brings_another_program:
            if any(result.exit_code for result in self._upshot.results.values()):
                number = self._backlog.held_back[0].number
                why = f"line {number} and the rest did not start: a run before their `wait` failed."
                self._halt(GpuyardError(f"{why} Mend or remove that, and add --resume."))
                return
            self._found.clear()
            for worker in self._workers:
                worker.found = Findings()
        self._backlog.begin_stage()
        self._more_devices_at = 0

    def _lease_another(self) -> None:
        if not self._waiting or time.monotonic() < self._more_devices_at:
            return
        self._more_devices_at = math.inf
        unused = sum(not (worker.runs or worker.has_had_turn) for worker in self._workers)
        ours, least_bytes = [one.device for one in self._workers], self._backlog.least_bytes
        devices = self._backlog.useful(self._leaser.devices, ours, self._found)
        allowed = self._options.gpus - len(ours) if self._options.gpus else len(devices)
        if (most := min(len(devices), allowed, self._waiting - unused)) <= 0:
            return
        self._watch.close()
        self._more_devices_at = time.monotonic() + _MORE_DEVICES_EVERY_S
        if not change_under_way(self._node.host):
            for leased in self._leaser.take_free(devices, most, least_bytes, self._to_borrow):
                self._add_worker(leased)
        if not self._workers:
            with signals_as_interrupts():
                self._add_worker(self._leaser.await_one(devices, least_bytes))
            self._more_devices_at = 0

    def _add_worker(self, leased: Leased) -> None:
        found = self._found.get(leased.admission.grant.device.label, Findings())
        has_library = bool(self._leaser.library or leased.admission.grant.background)
        self._workers.append(Worker(self._node, leased, found, has_library, self._tell))
        self._progress.leased(self._workers[-1], self._node.host.simulated)

    def _to_borrow(self, device: Device, spare_bytes: int) -> int:
        """All that is spare until a run has been measured, and then what the runs need."""
        found, options = self._found.get(device.label, Findings()), self._options
        each_bytes = options.mem or _BORROWED_HEADROOM * found.need_bytes
        if not (each_bytes and self._backlog.fresh):
            return spare_bytes
        supply = Supply(spare_bytes, len(os.sched_getaffinity(0)), None, take_turns=True)
        count = choose_count(found, supply, options.jobs, options.mem).jobs
        return min(spare_bytes, each_bytes * max(count, 1 if options.jobs else 4))

    def _fill_all(self) -> None:
        if self._waiting and self._more_devices_at == 0:
            return  # all that are free come first, or the runs could not be spread
        waiters: list[Waiter] | None = None
        for worker in sorted(self._workers, key=lambda one: len(one.runs)):
            while self._waiting and not worker.drains:
                if self._backlog.fresh:
                    worker.found = worker.found.before(self._backlog.fresh[0].line.kind)
                if len(worker.runs) >= (choice := self._choose(worker)).jobs:
                    break
                if worker.has_had_turn:
                    waiters = self._waiters() if waiters is None else waiters
                    if self._must_leave(worker, waiters):
                        break
                if worker.is_sick() or not self._start_one(worker, choice):
                    break
            if not (worker.runs or worker.closed):
                worker.close()

    def _waiters(self) -> list[Waiter]:
        queue = (one for one in read_leases(self._node.host).queue if not one.stopped)
        return [one for one in queue if one.drain or one.background == self._options.background]

    def _must_leave(self, worker: Worker, waiters: Sequence[Waiter]) -> bool:
        """Whether it is to give its device back once the runs there have ended."""
        if waiter := next((one for one in waiters if one.waits_for(worker.device)), None):
            self._progress.gives_way(worker, waiter)
            return True
        if worker.grant.background and not self._options.mem:  # it borrows anew, what they need
            before = self._found.get(worker.device.label, Findings()).need_bytes
            need = worker.found.need_bytes
            if need > before and (not before or HEADROOM * need > worker.size_bytes):
                return True
        return self._backlog.has_outgrown(worker.device, worker.found) or not worker.has_time

    def _choose(self, worker: Worker) -> Choice:
        if self._is_single:
            return Choice(1, "unknown", "there is only one run")
        if not (worker.can_share or self._options.jobs == 1):
            return Choice(1, "cannot", "nothing here could keep its runs' memory apart")
        cpus, workers = worker.leased.cpus, len(self._workers)
        cores = len(os.sched_getaffinity(0)) / workers
        if cpus:
            cores = len(cpus) / sum(one.leased.cpus == cpus for one in self._workers)
        host_bytes = self._host_spare.bytes // workers if self._host_spare else None
        supply = Supply(worker.leased.memory_bytes, cores, host_bytes, not worker.grant.soft)
        return choose_count(worker.found, supply, self._options.jobs, self._options.mem)

    def _start_one(self, worker: Worker, choice: Choice) -> bool:
        is_new = not (worker.runs or worker.has_had_turn)
        if (attempt := self._backlog.next_for(worker.size_bytes, is_new)) is None:
            return False
        serving = [one for one in self._workers if not one.drains]
        in_all = self._waiting + sum(len(one.runs) for one in serving)
        if (behind := math.ceil(in_all / len(serving)) - len(worker.runs) - 1) < 0:
            return False  # the others have fewer
        options, count = self._options, choice.jobs
        least_bytes = attempt.room_bytes or options.mem or 0
        if not (least_bytes or options.jobs):
            least_bytes = round(HEADROOM * worker.found.expected_bytes)
        exactly = bool(options.mem) and not attempt.starts
        claim = Claim(least_bytes, exactly, min(behind, self._waiting - 1))
        if (room := worker.room_for(claim, count)) is None:
            return False
        log = self._record.new_log(attempt.line.number).absolute()
        worker.start(attempt, log, count, room, measures=not options.jobs and self._waiting > 1)
        self._backlog.remove(attempt)
        if not attempt.starts:
            self._upshot.choices[worker.device.label] = choice
            self._progress.chose(worker, choice, room)
        return True

    def _await_news(self, wake: int) -> None:
        poll = select.poll()
        poll.register(wake, select.POLLIN)
        for worker in self._workers:
            poll.register(worker.leased.handle, select.POLLIN)
            if not worker.closed:
                poll.register(worker.leased.channel, select.POLLIN)
        due = min(self._measure_at, self._more_devices_at if self._waiting else math.inf)
        ready = dict(poll.poll(1000 * max(0, due - time.monotonic()) if self._workers else 0))
        for worker in list(self._workers):
            handle = worker.leased.handle
            if handle.fileno() in ready:
                handle.read()
            for outcome in worker.outcomes():
                self._take_in(worker, outcome)
            if handle.exited and handle.exited.outlived:  # the runner has been killed
                handle.stop()
            if handle.ended:
                self._remove(worker)

    def _measure(self) -> None:
        if (now := time.monotonic()) < self._measure_at:
            return
        alone = [worker for worker in self._workers if worker.measured]
        seen = self._watch.sample(wanted=bool(alone))
        for worker in self._workers:
            worker.measure_together()
            if worker.device.label in seen:
                worker.measure_alone(seen[worker.device.label])
        may_be_alone = any(len(worker.runs) < 2 for worker in self._workers) or not self._workers
        self._measure_at = now + (SAMPLE_EVERY_S if may_be_alone else _TICK_S)

    def _take_in(self, worker: Worker, outcome: Outcome) -> None:
        run, seconds, ending, cause = outcome
        attempt, code = run.attempt, ending.code
        if (code or cause) and self._upshot.was_stopped:
            return
        if cause:
            again = repeat_of(
                attempt, cause, ending, worker.size_bytes, self._backlog.largest_bytes
            )
            if again:
                self._backlog.repeats.append(again)
                self._more_devices_at = min(self._more_devices_at, time.monotonic())
                self._progress.repeats(again, cause, ending)
                return
        label, starts = worker.device.label, attempt.starts + 1
        number, command, _ = attempt.line
        if cause and not code:
            self._progress.doubts(number, cause, ending)
        result = Result(number, command, code, label, round(seconds, 3), run.log.name, starts)
        self._upshot.results[result.line] = result
        self._progress.ended(result, run.log)
        try:
            self._record.add(result)
        except GpuyardError as error:
            self._halt(error)

    def _remove(self, worker: Worker) -> None:
        exited = worker.leased.handle.wait()
        self._upshot.was_stopped |= exited.reason == "cancelled"
        for outcome in (*worker.outcomes(), *worker.cut_short(exited)):
            self._take_in(worker, outcome)
        worker.leased.held.close()
        self._workers.remove(worker)
        self._found[worker.device.label], self._more_devices_at = worker.found, 0

    def _halt(self, error: GpuyardError | OSError) -> None:
        """The runs that are under way go on to their end."""
        if self._upshot.error is None:
            self._upshot.error = (
                error if isinstance(error, GpuyardError) else GpuyardError(str(error))
            )
            if any(worker.runs for worker in self._workers):
                self._tell(f"warning: no more runs are started: {error}")

    def _end_all(self) -> None:
        if running := sum(len(worker.runs) for worker in self._workers):
            self._upshot.was_stopped = True
            self._progress.stops(running, self._workers[0].leased.admission.limits.grace_s)
        for worker in self._workers:
            worker.leased.handle.stop()
        for worker in list(self._workers):
            worker.leased.handle.wait(for_all=True)
            self._remove(worker)
