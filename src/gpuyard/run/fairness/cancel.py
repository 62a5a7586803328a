"""`queue cancel`: ending a job or a wait."""

import os
import select
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

import psutil

from gpuyard.host.caller import caller_uid
from gpuyard.host.ending import GRACE_S, end_processes, signal_processes
from gpuyard.host.host import Host
from gpuyard.host.leases import keeper_address, read_leases
from gpuyard.host.process_tree import descendants, marked, tree
from gpuyard.host.processes import user_name
from gpuyard.host.socket_names import connect
from gpuyard.host.tracing import holding_processes
from gpuyard.model.errors import BadInput, GpuyardError
from gpuyard.model.lease import Holder, Leases
from gpuyard.run.fairness.policy import limits_of
from gpuyard.run.keeping.channel import CANCEL, read

_ANSWER_S = 2.0
_RELEASE_S = 5.0


def cancel(host: Host, pids: Sequence[int]) -> list[str]:
    """End the jobs and waits of `pids`: the waits first, or they would start. Says what it did."""
    leases = read_leases(host)
    jobs = {pid: _jobs_of(pid, leases) for pid in pids}
    waits = [pid for pid in jobs if not jobs[pid]]
    holders = list(dict.fromkeys(holder for some in jobs.values() for holder in some))
    if not _end_waits(host, waits) or (holders and not _end_jobs(host, holders)):
        raise GpuyardError(
            "some of it has not ended. `gpuyard queue` lists that; root can kill it."
        )
    return [
        f"{'Ended the job' if jobs[pid] else 'Cancelled the wait'} of pid {pid}" for pid in jobs
    ]


def _jobs_of(pid: int, leases: Leases) -> list[Holder]:
    """Empty for a waiter. Raises unless it is the caller's to cancel."""
    holders = [holder for holder in leases.all_holders if holder.pid == pid]
    waiters = [waiter for waiter in leases.queue if waiter.pid == pid and not waiter.waking]
    if not (holders or waiters):  # last, since a starter may have gone, and its pid be another's
        holders = [holder for holder in leases.all_holders if holder.starter == pid]
    if not (holders or waiters):
        raise BadInput(f"pid {pid} holds no lease and does not wait. `gpuyard queue` lists those.")
    for uid in {one.uid for one in holders} or {waiters[0].uid}:
        if os.geteuid() != 0 and uid != caller_uid():
            owner = user_name(uid or 0)
            raise GpuyardError(f"pid {pid} is {owner}'s. Only they or root can cancel it.")
    return holders


def _end_waits(host: Host, pids: Sequence[int]) -> bool:
    for pid in pids:
        try:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGTERM)
                os.kill(pid, signal.SIGCONT)
        except PermissionError:
            raise GpuyardError(f"pid {pid} runs as another user. Cancel it with sudo.") from None
    return _await(host, lambda now: all(one.pid not in pids for one in now.queue), _RELEASE_S)


def _end_jobs(host: Host, holders: Sequence[Holder]) -> bool:
    """Ask the keepers; failing that signal the job; and at last kill what holds its lease."""
    try:
        grace_s = limits_of(host, holders[0].uid or 0).grace_s
    except BadInput:  # a broken policy must not keep anyone from freeing a GPU
        grace_s = GRACE_S

    def is_free(now: Leases) -> bool:
        return {one.job for one in holders}.isdisjoint(one.job for one in now.all_holders)

    def processes() -> list[psutil.Process]:
        return [process for holder in holders for process in _processes(holder)]

    keepers = [process for holder in holders for process in holding_processes(holder)]
    signal_processes(host, keepers, signal.SIGCONT)
    agreed = [_ask(host, holder) for holder in holders]
    if all(agreed):
        if _await(host, is_free, grace_s + _RELEASE_S):
            return True
        grace_s = 0
    end_processes(host, processes, grace_s)
    if not _await(host, is_free, _RELEASE_S) and not any(map(_is_running, holders)):
        signal_processes(host, keepers, signal.SIGKILL)
    return _await(host, is_free, _ANSWER_S)


def _ask(host: Host, holder: Holder) -> bool:
    """Whether its keeper has agreed."""
    if holder.keeper and (connection := connect(host, keeper_address(holder))):
        with connection, suppress(OSError):
            connection.send(CANCEL)
            return bool(select.select([connection], [], [], _ANSWER_S)[0] and read(connection))
    return False


def _await(host: Host, is_so: Callable[[Leases], bool], limit_s: float) -> bool:
    deadline = time.monotonic() + limit_s
    while not (done := is_so(read_leases(host))) and time.monotonic() < deadline:
        time.sleep(0.05)
    return done


def _is_running(holder: Holder) -> bool:
    return bool(marked(holder.job or "") or (holder.keeper and descendants(holder.keeper)))


def _processes(holder: Holder) -> list[psutil.Process]:
    found = descendants(holder.keeper) if holder.keeper else tree(holder.starter or holder.pid or 0)
    return [*(process for process in found if _is_of(holder, process)), *marked(holder.job or "")]


def _is_of(holder: Holder, process: psutil.Process) -> bool:
    """Anyone can name a lease, so only its user's processes count as the job's.

    What is in the keeper's own session is the keeper's work, such as removing a container.
    """
    try:
        return process.uids().real == holder.uid and os.getsid(process.pid) != holder.keeper
    except (psutil.Error, ProcessLookupError):
        return False
