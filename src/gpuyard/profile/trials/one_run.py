"""One run of the job under `try`: start it, put it under load, measure it, and end it."""

import math
import os
import threading
import time
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from gpuyard.driver.node import Node
from gpuyard.host.ending import end_processes
from gpuyard.host.job import STDERR, watched
from gpuyard.host.process_tree import JOBS, ProcessTree, tree
from gpuyard.host.signals import STOPS, SignalRelay, noting_continues
from gpuyard.model.caps import Caps
from gpuyard.model.errors import GpuyardError
from gpuyard.model.tell import Tell
from gpuyard.model.units import format_duration
from gpuyard.profile.phases import steady_part, steady_span
from gpuyard.profile.rates import RateMeter, RateOptions
from gpuyard.profile.recording.output import Output
from gpuyard.profile.recording.recorder import Recorder
from gpuyard.profile.recording.records import Throughput
from gpuyard.profile.recording.series import Run, Series
from gpuyard.profile.trials.estimate import is_steady
from gpuyard.profile.trials.launches import LaunchCounter, counting_launches
from gpuyard.profile.trials.load_command import LoadCommand
from gpuyard.profile.trials.work import Work, counters_of
from gpuyard.profile.verdict import IDLE_BELOW
from gpuyard.run.admit import Admission
from gpuyard.run.describe import describe
from gpuyard.run.job import Job
from gpuyard.run.keeping.channel import Exited
from gpuyard.run.keeping.rules import OUT_OF_TIME
from gpuyard.run.launch import Handle, launch

_INTERVAL_S = 0.2
_START_LIMIT_S = 900  # for a server to load its model
_SLACK_S = 30
_SETTLING_S = 15
_SLOWER_START = 4
_FIGURES_LATE_S = 30


@dataclass(frozen=True, kw_only=True)
class Subject:
    """How to measure the job. `duration_s` counts from when its work begins."""

    load: tuple[str, ...]
    rates: RateOptions
    duration_s: float | None


class JobFailed(GpuyardError):
    """The job ended badly, or hung, before it had been measured."""


class WasStopped(GpuyardError):
    """As by Ctrl-Z, whose pause would count as the job's time."""


class OutOfTime(GpuyardError):
    """A limit of the policy has ended the runs."""

    exit_code = OUT_OF_TIME


class Outcome(NamedTuple):
    """`throughput` is None where only `work` can give a rate.

    `start_s` is how long the job took to show work, if it did while it ran.
    """

    run: Run
    steady: Series
    throughput: Throughput | None
    work: Work
    start_s: float | None
    took_s: float


class HangTimeouts(NamedTuple):
    """How long a run may take to show work, and to finish, before it counts as hung."""

    start_s: float = math.inf
    all_s: float = math.inf


class Bench(NamedTuple):
    """What all the runs have in common."""

    node: Node
    job: Job
    admission: Admission
    subject: Subject
    tell: Tell


def timeouts_after(whole: Outcome, sm_share: float) -> HangTimeouts:
    """For a capped run. Its work takes at most 1 / `sm_share` as long, and twice that is given."""
    slower = max(_SLOWER_START, 1 / sm_share)  # the first figures may take whole steps of work
    start_s = math.inf if whole.start_s is None else _SLACK_S + slower * whole.start_s
    return HangTimeouts(start_s, _SLACK_S + 2 * whole.took_s / sm_share)


def run_once(
    bench: Bench, caps: Caps | None, timeouts: HangTimeouts, output: Output | None = None
) -> Outcome:
    """On the whole device, or under `caps`. Raises JobFailed. Nothing of the job is left."""
    node, job, admission, subject, tell = bench
    meter, grant = RateMeter(subject.rates), admission.grant._replace(caps=caps, soft=bool(caps))
    with ExitStack() as stack:
        launches = stack.enter_context(counting_launches())
        job = replace(job, env={**job.env, **launches.env})
        (spec,) = describe(node, job, [grant], [admission.lease.job], tell)
        admission = admission._replace(grant=grant)
        handle = launch(node, admission, spec, tell, afterwards=launches.unlink, tied=True)
        stack.callback(handle.wait, for_all=True)
        stack.callback(handle.stop)
        recorder = stack.enter_context(Recorder(node, output, _INTERVAL_S, tell))
        stack.enter_context(meter.scraping())
        pipe = stack.enter_context(meter.reading(echo=STDERR))
        unbuffered = {**os.environ, JOBS: spec.env[JOBS], "PYTHONUNBUFFERED": "1"}
        load = LoadCommand(subject.load, unbuffered, bool(subject.duration_s), meter, pipe, tell)
        recorder.begin("job", job.argv, grant.devices)
        watch = _Watch(bench, handle, timeouts, recorder, meter, load, launches)
        continued = stack.enter_context(noting_continues())
        with SignalRelay(watch.take_signal, watch.interrupted) as relay:
            with watched(handle.start(pipe), watch):
                relay.wait(handle.wait_for_exit)
            exited = handle.exited
            relay.wait(partial(handle.wait, for_all=True))
        assert exited
        time.sleep(0.05)  # for its last lines to be read
        own = meter.throughput()
        run = recorder.end(None if watch.stopped else exited.code, watch.stopped, own)
    if watch.interrupted.is_set():
        raise KeyboardInterrupt
    _require_no_keepers_end(exited)
    if continued:
        raise WasStopped("try was stopped in its first run, so the times are wrong. Run it again.")
    if load.problem:
        raise load.problem
    if watch.hang:
        why = f": {meter.why_none}" if any(subject.rates) and own is None else ""
        raise JobFailed(f"the job {watch.hang}{why}.")
    if exited.code and not watch.stopped:
        raise JobFailed(f"the job exited with {exited.code}. Its output is above.")
    if any(subject.rates) and own is None:
        raise GpuyardError(f"the job's rate is unknown: {meter.why_none}.")
    if not run.series:
        raise GpuyardError("the job ended before the counters were first read. Let it run longer.")
    series = _under_load(run.series[0], load) or run.series[0]
    start, stop = steady_span(series)
    steady = series.part(start, stop)
    if own is None and not subject.duration_s:
        # Start-up is the same on any slice, and would water the slowdown down.
        took_s = load.took_s or steady.seconds + _INTERVAL_S * _edges(series, start, stop)
        own = Throughput(rate=1 / took_s, rate_from="run-time", error=_INTERVAL_S / 2 / took_s)
    window = steady.time[0] - steady["seconds"][0], steady.time[-1]
    work = Work(counters_of(steady), launches.rates(*map(float, window)))
    return Outcome(run, steady, own, work, watch.start_s, watch.passed_s)


def _require_no_keepers_end(exited: Exited) -> None:
    """The keeper has said why, in the job's output."""
    if exited.reason == "cancelled":
        raise KeyboardInterrupt
    if exited.reason in ("time", "idle"):
        raise OutOfTime(
            f"the policy's {exited.reason} limit is up. With -o, the trials so far are kept."
        )
    if exited.reason == "uncapped":
        raise GpuyardError("the job ran outside its caps, so it cannot be measured under them.")


class _Watch:
    """Records the job from a thread, until it has ended or been measured, and then ends it."""

    def __init__(
        self,
        bench: Bench,
        handle: Handle,
        timeouts: HangTimeouts,
        recorder: Recorder,
        meter: RateMeter,
        load: LoadCommand,
        launches: LaunchCounter,
    ) -> None:
        self._bench, self._timeouts, self._launches = bench, timeouts, launches
        self._recorder, self._meter, self._load = recorder, meter, load
        self._handle = handle
        self._began = time.monotonic()
        self._said_late = False
        self.interrupted = threading.Event()
        self.stopped = False
        self.hang: str | None = None
        self.start_s: float | None = None
        self.passed_s = 0.0

    def take_signal(self, number: int) -> None:
        """One that would end `try` ends the job in good order first. Others are passed on."""
        if number in STOPS:
            self.interrupted.set()
        else:
            self._handle.signal(number)

    def __call__(self, pid: int, ended: threading.Event) -> None:
        bench, load, done = self._bench, self._load, threading.Event()
        if bench.subject.load:
            threading.Thread(target=load.drive, args=(done,), daemon=True).start()
        self._recorder.follow(ProcessTree(pid).has, ended, self._goes_on)
        done.set()
        self.stopped = not ended.is_set()
        if self.stopped and not self.interrupted.is_set():
            self._meter.echoes = False  # as we end it, an MPS client prints a CUDA error
        end_processes(bench.node.host, lambda: tree(load.pid) if load.pid else [])
        self._handle.stop()

    def _goes_on(self) -> bool:
        subject, self.passed_s = self._bench.subject, time.monotonic() - self._began
        self._launches.sample()
        if self.interrupted.is_set() or self._load.problem:
            return False
        worked_s = self._meter.seconds if any(subject.rates) else _worked_s(self._work_so_far())
        if worked_s and self.start_s is None:
            self.start_s = self.passed_s
        if self.start_s is None and any(subject.rates):
            self._say_if_figures_are_late()
        if subject.duration_s and self._has_enough(worked_s, subject.duration_s):
            return False
        if not subject.duration_s and self._load.took_s is not None:
            return False
        if self.start_s is None and self.passed_s > self._start_limit_s():
            self.hang = f"showed no work in {format_duration(self.passed_s)}"
        elif self.passed_s > self._timeouts.all_s:
            self.hang = f"had not finished after {format_duration(self.passed_s)}"
        return self.hang is None

    def _has_enough(self, worked_s: float, duration_s: float) -> bool:
        """The counters cannot tell compiling from work, so they get a while longer to settle."""
        if worked_s < duration_s:
            return False
        if any(self._bench.subject.rates) or worked_s >= 2 * duration_s + _SETTLING_S:
            return True
        work = self._work_so_far()
        return work is not None and is_steady(steady_part(work))

    def _work_so_far(self) -> Series | None:
        every = self._recorder.so_far().series
        if not every:
            return None
        return _under_load(every[0], self._load) if self._bench.subject.load else every[0]

    def _say_if_figures_are_late(self) -> None:
        """A mistyped --rate would else be waited for in silence."""
        if not self._said_late and _worked_s(self._work_so_far()) > _FIGURES_LATE_S:
            self._said_late = True
            if self._meter.throughput() is None:
                self._bench.tell(f"  the GPU is at work, but so far {self._meter.why_none}")

    def _start_limit_s(self) -> float:
        """A job that ends by itself may take as long as it likes on the whole device."""
        subject = self._bench.subject
        endless = subject.duration_s or (subject.load and self._load.is_kept_waiting)
        if endless and self._timeouts.start_s == math.inf:
            return _START_LIMIT_S
        return self._timeouts.start_s


def _edges(series: Series, start: int, stop: int) -> float:
    """The samples beside the steady ones are about half work."""
    return ((start > 0) + (stop < len(series))) / 2


def _under_load(series: Series, load: LoadCommand) -> Series | None:
    """The samples since the server has answered its load. Before that it was starting."""
    if load.since is None:
        return None
    start = int(series.time.searchsorted(load.since)) + 1
    return series.part(start, len(series)) if start < len(series) else None


def _worked_s(series: Series | None) -> float:
    if series is None or not (series.busy >= IDLE_BELOW).any():
        return 0
    return steady_part(series).seconds
