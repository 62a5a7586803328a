"""Which lease a process on a GPU runs under."""

import re
from collections.abc import Sequence
from contextlib import suppress

import psutil

from gpuyard.host.process_tree import ancestry, jobs_in, process_of
from gpuyard.model.gpu import Device, Process
from gpuyard.model.lease import Holder

_STARTED_WITHIN_S = 2.0  # a start counts from the boot, whose time is in whole seconds


def holder_of(process: Process, holders: Sequence[Holder]) -> Holder | None:
    """Of those on its device. For a job inside another, that is the inner one."""
    if not holders:
        return None
    if named := [holder for holder in holders if process.pid in holder.pids]:
        return named[0]
    line, jobs = [process.pid], []
    with suppress(psutil.Error):
        found = psutil.Process(process.pid)
        line = ancestry(found)
        jobs = jobs_in(found.environ())
    traced = [holder for pid in line for holder in holders if pid in (holder.keeper, holder.pid)]
    # A container is no descendant of its keeper, and another user's variables are hidden.
    traced += [holder for job in reversed(jobs) for holder in holders if holder.job == job]
    traced += [h for h in holders if process.container and h.has_room and not h.memory_bytes]
    return traced[0] if traced else None


def holding_processes(holders: Sequence[Holder]) -> list[psutil.Process]:
    """The gpuyard processes that have their names open, of those that we may look at."""
    jobs, sockets = {holder.job for holder in holders}, psutil.net_connections("unix")
    noted = ((one.pid, re.search(r"/note/(\w+)_", str(one.laddr))) for one in sockets)
    pids = {pid for pid, note in noted if pid and note and note[1] in jobs}
    return [process for pid in pids for process in process_of(pid)]


def strays_on(device: Device, holders: Sequence[Holder]) -> tuple[Process, ...]:
    """Its jobs that are surely none of the `holders`'.

    A hidden or contained one cannot be traced, so it is a stray only if it was there before them.
    """
    if not holders:
        return device.jobs
    first_lease = min(holder.since or 0 for holder in holders) - _STARTED_WITHIN_S

    def is_stray(job: Process) -> bool:
        traceable = job.command and not job.container
        older = job.started is not None and job.started < first_lease
        return bool(traceable or older) and holder_of(job, holders) is None

    return tuple(filter(is_stray, device.jobs))
