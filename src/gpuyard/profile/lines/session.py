"""Tracing a job while it is recorded. The stack is sampled throughout, and the GPU in windows."""

import math
import os
import random
import signal
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from gpuyard.driver.facts import read_cuda_version
from gpuyard.host.caller import caller_uid
from gpuyard.host.process_tree import is_running
from gpuyard.host.signals import PASSED_ON
from gpuyard.host.socket_names import peer_pid, peer_uid
from gpuyard.model.errors import GpuyardError
from gpuyard.profile.lines import injection
from gpuyard.profile.lines.join import Activity, Lines, traces_of
from gpuyard.profile.lines.naming import Names
from gpuyard.profile.lines.stacks import NotPython, Spy, Stacks
from gpuyard.profile.lines.threads import driving_thread
from gpuyard.profile.lines.tracee import TAKEN, Tracee
from gpuyard.profile.lines.windows import Span, Times, Window, pause_after, span_of
from gpuyard.profile.recording.recorder import Recorder
from gpuyard.profile.recording.traces import Untraced

_ROUND_S = 5.0  # py-spy holds all that it has sampled until it ends
_EARLY_S, _EARLY_TRACE_S = 120.0, 0.25  # so that start-up can be cut off closely
_SHORTEST_WINDOW_S, _FIRST_WINDOW_S = 0.02, 0.15
_ANSWER_S, _BEFORE_A_SIGNAL_S = 10.0, 1.0
_LATE_S, _LONGEST_CALL_S = 0.1, 20.0  # the tracer waits so long for a CUDA call to end
_SUSPENDED_FROM_S = 60.0  # of a round, as after Ctrl-Z. Joining it would take memory without end.
_CUT_OFF = (
    "A process has closed the tracer's connection and runs on, so from then on no lines are known "
    "of its GPU."
)
_NO_PROCESS = (
    "Nothing was traced: the job did not start CUDA, or did so without gpuyard's variables, as in "
    "a container."
)
_NO_KERNEL = "Nothing was traced: it launched no kernel in that time. Let it run for longer."
_NO_OWN_KERNEL = (
    "Nothing was traced: this process launched no kernel in the block. For its children, use "
    "`gpuyard profile --lines`."
)

Round = list[dict[Tracee, Window]]


class Session:
    """From `__enter__`, after the recorder has begun, until `__exit__`.

    For a recording of this very process, `thread` is the one whose lines count.
    """

    def __init__(self, recorder: Recorder, thread: int | None = None) -> None:
        self._recorder, self._thread = recorder, thread
        self._address = f"gpuyard-trace/{os.urandom(8).hex()}"
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._has_news, self._stops = threading.Event(), False
        self._ending = threading.Lock()
        self._tracees: list[Tracee] = []
        self._unsampled: set[int] = set()
        self._spans: dict[str, Span | None] = {}
        self._names, self._notes = Names(), set[str]()
        self._awaits_cuda, self._was_called = thread is not None, False
        self._random = random.Random()  # the module's own may be the recorded program's
        self._drivers: dict[str, Tracee] = {}
        self._cuda_major = (read_cuda_version() or 0) // 1000 or None
        self._next_at, self._first_work = 0.0, math.inf

    def __enter__(self) -> "Session":
        self._listener.bind(f"\0{self._address}")
        self._listener.listen()
        _started(self._accept)
        self._join_once_cuda_is_loaded()
        self._tracing = _started(self._trace)
        return self

    def __exit__(self, *_: object) -> None:
        with self._ending:
            if not self._stops:
                self._end()

    def step_aside(self) -> None:
        """End early, for a profiler of this very process. It returns once CUPTI is free."""
        with self._ending:
            if not self._stops:
                self._note(TAKEN)
                self._end()

    def collect(self) -> None:
        """End the open windows now, from any thread. A process that is killed loses its own."""
        awaited = [
            (tracee, tracee.windows_told) for tracee in self._traced() if tracee.is_in_window
        ]
        for tracee, _ in awaited:
            tracee.trace(0)
        deadline = time.monotonic() + _BEFORE_A_SIGNAL_S
        for tracee, told in awaited:
            while tracee.is_traced and tracee.windows_told == told and time.monotonic() < deadline:
                time.sleep(0.001)

    def _end(self) -> None:
        self._stops = True
        self._has_news.set()
        self._tracing.join()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        if self._thread:  # this process's next line may start another profiler
            for tracee in self._tracees:
                tracee.dismiss()
            self._await(lambda: all(t.has_gone for t in self._tracees), _ANSWER_S, heeds_stop=False)
        for tracee in self._tracees:
            tracee.hang_up()
            self._note(tracee.why)
        if not (self._spans or self._notes):
            of_a_job = _NO_KERNEL if self._was_called else _NO_PROCESS
            self._note(_NO_OWN_KERNEL if self._thread else of_a_job)

    def env_for(self, env: Mapping[str, str]) -> Mapping[str, str]:
        """A job's variables. Raises if it cannot be traced."""
        return injection.tracing_env(env, self._address)

    def _note(self, note: str | None) -> None:
        if note and note not in self._notes:
            self._notes.add(note)
            self._recorder.add([Untraced(note)])

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                connection, _ = self._listener.accept()
                if peer_uid(connection) in (caller_uid(), os.getuid()):
                    self._greet(connection)
                else:
                    connection.close()

    def _greet(self, connection: socket.socket) -> None:
        self._was_called, pid = True, peer_pid(connection)
        path, advice = injection.cupti_for(pid, self._cuda_major)
        with suppress(OSError):
            connection.send(os.fsencode(path), socket.MSG_NOSIGNAL)
        self._tracees.append(tracee := Tracee(connection, pid, advice, self._has_news))
        _started(tracee.listen)
        self._has_news.set()

    def _trace(self) -> None:
        try:
            while not self._stops:
                self._join_once_cuda_is_loaded()
                if self._await(lambda: bool(self._traced()), _FIRST_WINDOW_S):
                    self._round()
        except Exception as error:  # the job, and the rest of its recording, must go on
            self._note(f"Tracing ended early: {str(error).rstrip('.')}.")

    def _join_once_cuda_is_loaded(self) -> None:
        if self._awaits_cuda and injection.uses_cuda():
            self._awaits_cuda = False
            try:
                injection.trace_this_process(self._address)
            except GpuyardError as error:
                self._note(f"Nothing was traced, since {error}")

    def _traced(self) -> list[Tracee]:
        return [tracee for tracee in self._tracees if tracee.is_traced]

    def _await(self, is_so: Callable[[], bool], limit_s: float, heeds_stop: bool = True) -> bool:
        deadline = time.monotonic() + limit_s
        while not (is_so() or (self._stops and heeds_stop)) and time.monotonic() < deadline:
            self._has_news.wait(deadline - time.monotonic())
            self._has_news.clear()
        return is_so()

    def _round(self) -> None:
        """It ends early when another process begins to work, so that all are sampled."""
        began, windows = time.time(), Round()
        last_asked = began
        working = [tracee for tracee in self._traced() if tracee.has_worked]
        self._first_work = min(self._first_work, began if working else math.inf)
        is_early = began < self._first_work + _EARLY_S
        spies = self._spies(working)
        end = time.monotonic() + _ROUND_S
        untraced = [one for one in self._tracees if one.why and is_running(one.pid)]
        cut_off = [one for one in self._tracees if one.has_gone and not one.why]

        def is_over() -> bool:
            traced = self._traced()
            return not traced or [one for one in traced if one.has_worked] != working

        try:
            while not (self._stops or is_over()) and time.monotonic() < end:
                self._await(is_over, min(self._next_at, end) - time.monotonic())
                if time.monotonic() >= self._next_at and not (self._stops or is_over()):
                    left_s = end - time.monotonic() if working else 0
                    last_asked = time.time()
                    windows.append(self._window(max(left_s, _FIRST_WINDOW_S), spies))
        finally:
            for spy in spies.values():
                spy.stop()
            stacks = {tracee: self._result(tracee, spy) for tracee, spy in spies.items()}
        step_s = _EARLY_TRACE_S if is_early else 2 * _ROUND_S
        untraced += [one for one in self._tracees if one.why and not one.has_worked]
        untraced += filter(self._goes_on_untraced, cut_off)
        # Lines from a window that was lost with its process would all be blamed alike.
        is_lost = windows and not windows[-1] and any(one.has_gone for one in working)
        if 0 < (seconds := (last_asked if is_lost else time.time()) - began) < _SUSPENDED_FROM_S:
            edges = np.linspace(began, began + seconds, math.ceil(seconds / step_s) + 1)
            self._record(windows, stacks, edges.tolist(), untraced)
        for tracee in [one for one in self._tracees if one.has_gone]:
            if not is_running(tracee.pid):
                self._tracees.remove(tracee)
            self._note(tracee.why)

    def _goes_on_untraced(self, gone: Tracee) -> bool:
        """After an exec, a process that starts CUDA again is a new tracee."""
        later = self._tracees[self._tracees.index(gone) + 1 :]
        return is_running(gone.pid) and all(one.pid != gone.pid for one in later)

    def _spies(self, working: Sequence[Tracee]) -> dict[Tracee, Spy]:
        spies = {}
        for tracee in (one for one in working if one.pid not in self._unsampled):
            try:
                spies[tracee] = Spy(tracee.pid)
            except GpuyardError as error:
                self._no_lines(tracee, error)
        return spies

    def _result(self, tracee: Tracee, spy: Spy) -> Stacks | None:
        try:
            return spy.result()
        except GpuyardError as error:
            if isinstance(error, NotPython) or not tracee.has_gone:
                self._no_lines(tracee, error)
            return None

    def _no_lines(self, tracee: Tracee, error: GpuyardError) -> None:
        self._unsampled.add(tracee.pid)
        self._note(f"No lines are known of a process, since {str(error).rstrip('.')}.")

    def _window(self, seconds: float, spies: dict[Tracee, Spy]) -> dict[Tracee, Window]:
        """The same one in all processes, since several may share a device.

        One that is late is in a long call. That may be its first work, so it joins the `spies`.
        """
        tracees = self._traced()
        for tracee in tracees:
            tracee.trace(seconds)

        def is_closed() -> bool:
            return not any(tracee.is_in_window for tracee in tracees)

        self._await(is_closed, _SHORTEST_WINDOW_S)

        def has_enough() -> bool:
            is_joined = self._traced() != tracees
            return is_closed() or is_joined or any(t.has_enough for t in tracees)

        if not self._await(has_enough, seconds + _LATE_S) and not self._stops:
            spies |= self._spies([t for t in tracees if t.is_in_window and t not in spies])
            self._await(has_enough, _LONGEST_CALL_S)
        if not is_closed():
            for tracee in tracees:
                tracee.trace(0)
            self._await(is_closed, _ANSWER_S, heeds_stop=False)
        closed = {tracee: tracee.window for tracee in tracees if tracee.window}
        # At random, or the windows could keep missing the same part of a loop.
        pause_s = pause_after(list(closed.values())) * self._random.uniform(0.7, 1.3)
        self._next_at = time.monotonic() + pause_s
        return closed if len(closed) == len(tracees) else {}  # or a lost one's work is idleness

    def _record(
        self,
        windows: Round,
        stacks: Mapping[Tracee, Stacks | None],
        edges: Sequence[float],
        untraced: Sequence[Tracee],
    ) -> None:
        for together in windows:
            for device in (device for window in together.values() for device in window.work):
                self._spans.setdefault(device, None)
        for device in self._spans:
            info = self._recorder.device_with(device)
            hiding = [tracee for tracee in untraced if tracee.may_hide_work_on(device)]
            for tracee in hiding:
                self._note(tracee.why or _CUT_OFF)
            if info is None or hiding:
                continue
            still = self._recorder.still_times(info.uuid)
            guesses = still is None
            spans, work, counts = list[Span](), [], Counter[Tracee]()
            for together in filter(None, windows):
                span = span_of(list(together.values()), device, self._spans[device], guesses)
                self._spans[device], spans = span, [*spans, *filter(None, [span])]
                for tracee, window in together.items():
                    if device in window.work:
                        work.append((window.work[device], window.names))
                        counts[tracee] += len(window.work[device].start)
            if counts:
                self._drivers[device] = counts.most_common(1)[0][0]
            driver = self._drivers.get(device)
            starts = np.concatenate([np.empty(0), *(some.start for some, _ in work)])
            lines = self._lines(driver, stacks.get(driver), starts) if driver else None
            activity = Activity(info.uuid or "", info.sm_count or 1, spans, work, still or ())
            for trace in traces_of(activity, lines, edges, self._names.kernel_id):
                self._recorder.add([*self._names.new_in(trace), trace])

    def _lines(self, tracee: Tracee, stacks: Stacks | None, starts: Times) -> Lines | None:
        waits = partial(self._names.waits, folder=tracee.folder)
        if not (stacks and (changes := driving_thread(stacks, self._thread, waits, starts))):
            return None
        sites = [self._names.site_id(stack, tracee.folder) for _, stack in changes]
        times = np.array([at for at, _ in changes])
        return Lines(times, np.array(sites), stacks.end, stacks.rate)


def _started(work: Callable[[], object]) -> threading.Thread:
    """A thread that leaves the signals for the job to the main one."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, PASSED_ON)
    try:
        (thread := threading.Thread(target=work, daemon=True)).start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    return thread
