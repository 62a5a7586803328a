"""Which processes belong to a job."""

import ctypes
import os
from collections.abc import Mapping
from contextlib import suppress

import psutil

JOBS = "GPUYARD_JOB"  # the ids of the jobs that a process is part of, the innermost last
OF_NO_JOB = {JOBS: ""}  # for a program that serves many jobs
_DETACHED = "gpuyard-detach"
_PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 15, 36


class ProcessTree:
    """A process and its descendants. One that was seen stays a member after its parent ends."""

    def __init__(self, root: int) -> None:
        self._root = root
        self._known = {root: True}

    def has(self, pid: int) -> bool:
        """Whether `pid` is the root or descends from it."""
        if pid not in self._known:
            try:
                parents = psutil.Process(pid).parents()
            except psutil.Error:
                return False
            self._known[pid] = any(self._known.get(parent.pid) for parent in parents)
        return self._known[pid]

    def is_running(self) -> bool:
        """Whether the root still runs."""
        return is_running(self._root)


def adopt_orphans() -> None:
    """From now on, all that this process starts stays among its descendants."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0)


def stand_apart() -> None:
    """Make this process and its forks no part of the job that started it.

    Nothing can leave a keeper's descendants, and /proc shows the variables that a process began
    with. So the mark is its name.
    """
    ctypes.CDLL(None).prctl(_PR_SET_NAME, _DETACHED.encode(), 0, 0, 0)
    os.environ.pop(JOBS, None)


def is_apart(process: psutil.Process) -> bool:
    """Whether it and all below it are no part of the job that they descend from."""
    try:
        return process.name() == _DETACHED or process.environ().get(JOBS) == ""
    except psutil.Error:
        return False


def descendants(pid: int) -> list[psutil.Process]:
    """The live processes below `pid`, without those that stand apart."""
    try:
        below = psutil.Process(pid).children(recursive=True)  # each after its parent
    except psutil.Error:
        return []
    ours = {pid}
    for process in below:
        with suppress(psutil.Error):
            if process.ppid() in ours and not is_apart(process):
                ours.add(process.pid)
    return [process for process in below if process.pid in ours and is_alive(process)]


def ancestry(process: psutil.Process) -> list[int]:
    """Its pid and its ancestors', the nearest first, as far as one that stands apart."""
    line = [process.pid]
    with suppress(psutil.Error):
        while not is_apart(process) and process.ppid():
            process = psutil.Process(process.ppid())
            line.append(process.pid)
    return line


def process_of(pid: int) -> list[psutil.Process]:
    """The process, or nothing if it has gone."""
    try:
        return [psutil.Process(pid)]
    except psutil.Error:
        return []


def tree(pid: int) -> list[psutil.Process]:
    """A process and its live descendants."""
    return [*process_of(pid), *descendants(pid)]


def is_alive(process: psutil.Process) -> bool:
    """A zombie is not: it has let go of its GPU."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def is_running(pid: int) -> bool:
    """Whether there is such a process, and it is alive."""
    return any(map(is_alive, process_of(pid)))


def jobs_in(environ: Mapping[str, str]) -> list[str]:
    """The jobs that a process with these variables is part of."""
    return environ.get(JOBS, "").split()


def mark_of(job: str) -> str:
    """The value of `JOBS` for a job that this process starts."""
    return " ".join([*jobs_in(os.environ), job])


def marked(job: str) -> list[psutil.Process]:
    """The processes, in any container, whose variables say that they are part of this job."""
    return [one for one, environ in with_variable(JOBS, job).items() if job in jobs_in(environ)]


def with_variable(name: str, part: str) -> dict[psutil.Process, Mapping[str, str]]:
    """Those that began with `part` in this variable and do not stand apart, with all of theirs."""
    found: dict[psutil.Process, Mapping[str, str]] = {}
    sought = os.fsencode(part)
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            # A plain search first: to parse every process's variables takes five times as long.
            with open(f"/proc/{pid}/environ", "rb", buffering=0) as file:
                if sought not in file.read():
                    continue
            environ = (process := psutil.Process(pid)).environ()
            if part in environ.get(name, "") and not is_apart(process):
                found[process] = environ
    return found
