"""Samples of a process's Python stack. py-spy reads them from outside, and never stops it."""

import os
import re
import shutil
import signal
import site
import sysconfig
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime, timezone
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec import Struct

from gpuyard.host.trust import require_trusted
from gpuyard.model.errors import GpuyardError

_RATES, _BUSY_SHARE = (20, 250), 0.3
_SAMPLE_S, _THREAD_S = 3e-4, 2e-5
_MOST_S = 30  # so that it ends even if gpuyard is killed
# Its trace counts from its own start. The only wall time that it gives is on this line of its log.
_LOGGING = {"RUST_LOG": "py_spy::config=info", "RUST_LOG_STYLE": "never"}
_STARTED = re.compile(r"\[([0-9T:-]{19})(\.[0-9]+)Z INFO +py_spy::config\]")


class Frame(NamedTuple):
    """Of a stack, which lists the outermost first."""

    file: str
    line: int
    function: str


Stack = tuple[Frame, ...]
Change = tuple[float, Stack]  # a sample that differs from the one before, and its wall time


class Stacks(NamedTuple):
    """Each thread's changes. Samples came at random, `rate` a second."""

    threads: Mapping[int, Sequence[Change]]
    end: float
    rate: float


class _Place(Struct, gc=False):
    filename: str
    line: int


class _Event(Struct, gc=False):
    """The beginning or the end of a frame."""

    args: _Place
    name: str
    ph: str
    tid: int
    ts: int


class NotPython(GpuyardError):
    """The process has no stack to sample."""


class Spy:
    """Samples from when it is made until `result`."""

    def __init__(self, pid: int) -> None:
        self._rate = rate = _rate_for(pid)
        program = _py_spy()
        argv = [program, "record", f"--pid={pid}", f"--rate={rate}", f"--duration={_MOST_S}"]
        argv += ["--nonblocking", "--idle", "--full-filenames", "--format=chrometrace"]
        self._trace, self._log = os.memfd_create("trace"), os.memfd_create("log")
        places = {0: self._trace, 1: self._log, 2: self._log}
        self._pid = os.posix_spawn(
            program,
            [*argv, "--output=/proc/self/fd/0"],
            _LOGGING,
            file_actions=[(os.POSIX_SPAWN_DUP2, file, to) for to, file in places.items()],
            setsid=True,
            setsigmask=(),
            setsigdef=(signal.SIGINT,),
        )

    def stop(self) -> None:
        """It then writes what it has."""
        with suppress(ProcessLookupError):
            os.kill(self._pid, signal.SIGINT)

    def result(self) -> Stacks | None:
        """After `stop`. None if it had not begun. Raises if it cannot sample that process."""
        with open(self._trace, "rb") as trace_file, open(self._log, "rb") as log_file:
            with suppress(ChildProcessError):
                os.waitpid(self._pid, 0)
            log_file.seek(0)
            log, trace = log_file.read().decode(errors="replace"), trace_file.read()
        if not trace:
            _raise_for(log)
            return None
        if not (started := _STARTED.search(log)):
            raise GpuyardError("this py-spy does not say when it began. Install py-spy 0.4")
        second = datetime.fromisoformat(started[1]).replace(tzinfo=timezone.utc).timestamp()
        errors = re.search(r"Errors: (\d+)", log)
        failed = int(errors[1]) if errors else 0
        return parse_trace(trace, second + float(started[2]), self._rate, failed)


def parse_trace(trace: bytes, started: float, rate: float, failed: int) -> Stacks | None:
    """The events of one sample of a thread have one time, and those of the end close all frames.

    A sample has `failed` where the stack changed as it was read.
    """
    events = msgspec.json.decode(trace, type=list[_Event])
    if not events:
        return None
    threads: dict[int, list[Change]] = {}
    stacks: dict[int, list[Frame]] = {}
    for event, later in zip(events, [*events[1:], None], strict=True):
        if event.ts == events[-1].ts:
            break
        stack = stacks.setdefault(event.tid, [])
        if event.ph == "B":
            stack.append(Frame(event.args.filename, event.args.line, event.name))
        else:
            stack.pop()
        if later is None or (later.ts, later.tid) != (event.ts, event.tid):
            threads.setdefault(event.tid, []).append((started + event.ts / 1e6, tuple(stack)))
    rate = max(rate / 2, rate - 1e6 * failed / max(1, events[-1].ts - events[0].ts))
    return Stacks(threads, started + events[-1].ts / 1e6, rate) if threads else None


def _rate_for(pid: int) -> int:
    """Samples must stay apart to come at random, and py-spy looks at every thread for each."""
    threads = 1
    with suppress(OSError):
        threads = len(os.listdir(f"/proc/{pid}/task"))
    return round(max(_RATES[0], min(_RATES[1], _BUSY_SHARE / (_SAMPLE_S + threads * _THREAD_S))))


def _raise_for(log: str) -> None:
    if "Permission" in log:
        raise GpuyardError(
            "this system does not let py-spy read the job's memory. See kernel.yama.ptrace_scope, "
            "or give a container --cap-add SYS_PTRACE"
        )
    if re.search(r"Failed to (find python version|get python version|find a python interp)", log):
        raise NotPython("it is no Python program")
    if error := re.search(r"(?m)^Error: (.*)", log):
        raise GpuyardError(f"py-spy failed: {error[1].rstrip('.')}")


def _py_spy() -> str:
    beside = os.pathsep.join([sysconfig.get_path("scripts"), f"{site.getuserbase()}/bin"])
    if not (found := shutil.which("py-spy", path=beside) or shutil.which("py-spy")):
        raise GpuyardError("py-spy is not installed beside gpuyard, or on the PATH")
    require_trusted(Path(found), "run")
    return found
