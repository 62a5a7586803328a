"""`queue cancel`: ending a job or a wait."""

import os
import signal
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress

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
from gpuyard.run.keeping.channel import CANCEL, receive

_ANSWER_S, _EACH_S = 2.0, 0.1
_RELEASE_S = 5.0
_MOST_AT_ONCE = 128  # connections, well within the usual limit on open files
_NOT_ENDED = "some of it has not ended. `gpuyard queue` lists that; root can kill it."


def cancel(host: Host, targets: Sequence[int | str]) -> list[str]:
    """End the jobs and waits of these pids or replicas. Says what it did.

    The waits go first, or they would start.
    """
    leases = read_leases(host)
    jobs = {
        one: _jobs_of(one, leases) if isinstance(one, int) else _replicas_of(one, leases)
        for one in targets
    }
    waits = [pid for pid in jobs if isinstance(pid, int) and not jobs[pid]]
    holders = list(dict.fromkeys(holder for some in jobs.values() for holder in some))
    if not _end_waits(host, waits):
        raise GpuyardError(_NOT_ENDED)
    end_jobs(host, holders)
    return [
        f"{'Ended the job' if some else 'Cancelled the wait'} of pid {one}"
        if isinstance(one, int)
        else f"Ended {', '.join(sorted(f'{h.workload}/{h.replica}' for h in some))}"
        for one, some in jobs.items()
    ]


def end_jobs(host: Host, holders: Sequence[Holder]) -> None:
    """Side by side, and until their leases have gone."""
    if holders and not _end_jobs(host, holders):
        raise GpuyardError(_NOT_ENDED)


def ask_keepers(
    host: Host, holders: Sequence[Holder], words: bytes, limit_s: float
) -> dict[Holder, str]:
    """The answers of those that give one in time."""
    if len(holders) > _MOST_AT_ONCE:
        first, rest = holders[:_MOST_AT_ONCE], holders[_MOST_AT_ONCE:]
        return ask_keepers(host, first, words, limit_s) | ask_keepers(host, rest, words, limit_s)
    deadline, answers = time.monotonic() + limit_s, {}
    with ExitStack() as stack:
        asked = {one: made for one in holders if (made := connect(host, keeper_address(one)))}
        for connection in list(map(stack.enter_context, asked.values())):
            with suppress(OSError):
                connection.send(words, socket.MSG_NOSIGNAL)
        for holder, connection in asked.items():
            connection.settimeout(max(0.001, deadline - time.monotonic()))
            with suppress(OSError):
                if isinstance(answer := receive(connection), str):
                    answers[holder] = answer
    return answers


def _replicas_of(name: str, leases: Leases) -> list[Holder]:
    """`chat/0`, or all of `chat`. The caller's own come before others', which only root may end."""
    named = [h for h in leases.all_holders if name in (h.workload, f"{h.workload}/{h.replica}")]
    found = [one for one in named if one.workload and one.uid == caller_uid()]
    if not (found := found or [one for one in named if one.workload and os.geteuid() == 0]):
        raise BadInput(f"{name!r} is no pid, and no replica of yours. `gpuyard queue` lists those.")
    if len({(one.uid, one.project) for one in found}) > 1:
        pids = ", ".join(str(one.pid) for one in found)
        raise BadInput(f"several files or users run {name}. Name a pid instead: {pids}.")
    return found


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

    keepers = holding_processes(holders)
    signal_processes(host, keepers, signal.SIGCONT)
    kept = [holder for holder in holders if holder.keeper or holder.manager]
    if len(ask_keepers(host, kept, CANCEL, _ANSWER_S + _EACH_S * len(kept))) == len(holders):
        if _await(host, is_free, grace_s + _RELEASE_S):
            return True
        grace_s = 0
    end_processes(host, processes, grace_s)
    if not _await(host, is_free, _RELEASE_S) and not any(map(_is_running, holders)):
        signal_processes(host, keepers, signal.SIGKILL)
    return _await(host, is_free, _ANSWER_S)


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
