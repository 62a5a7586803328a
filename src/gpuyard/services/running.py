"""The replicas of one file that run now: finding them, and stopping them."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

import msgspec
import psutil

from gpuyard.fitting.project import Project
from gpuyard.host.caller import caller_uid
from gpuyard.host.ending import end_processes
from gpuyard.host.host import Host
from gpuyard.host.leases import is_stopped, read_leases
from gpuyard.host.process_tree import is_alive, is_apart, jobs_in, with_variable
from gpuyard.host.socket_names import close, connect, listen, peer_pid
from gpuyard.model.errors import GpuyardError
from gpuyard.model.lease import Holder
from gpuyard.model.tell import Tell
from gpuyard.model.units import counted
from gpuyard.run.fairness.cancel import ask_keepers, end_jobs
from gpuyard.run.keeping.channel import DESCRIBE
from gpuyard.services.difference import key_of, named
from gpuyard.services.records import Records
from gpuyard.services.wanted import MARK, Definition

_ANSWER_S = 30.0
_TIDYING_S = 10.0
_LOOK_EVERY_S = 1.0


class LockIsStopped(GpuyardError):
    """The command that has the lock is stopped, as by Ctrl-Z."""


@contextmanager
def project_lock(
    host: Host, project: Project, tell: Tell, meanwhile: Callable[[], object] = lambda: None
) -> Iterator[None]:
    """One command at a time changes a file's replicas. Forks hold it too, until they launch."""
    name, look_at = f"project/{caller_uid()}/{project.id}", time.monotonic() + _LOOK_EVERY_S
    other = None
    while not (lock := listen(host, name)):
        if time.monotonic() > look_at:
            if other is None and (connection := connect(host, name)):
                with connection:
                    other = peer_pid(connection)
                tell(f"Waiting for another `up` or `down` of this file (pid {other}).")
            if other and is_stopped(other):
                raise LockIsStopped("that one is stopped. Continue it with `fg`, or kill it.")
            meanwhile()
            look_at = time.monotonic() + _LOOK_EVERY_S
        time.sleep(0.05)
    try:
        yield
    finally:
        close(lock)


def replicas_of(host: Host, project: Project) -> list[Holder]:
    """The caller's, however they were started."""
    holders = read_leases(host, with_queue=False).all_holders
    return sorted((one for one in holders if project.started(one, caller_uid())), key=key_of)


def definitions_of(host: Host, holders: Sequence[Holder]) -> dict[Holder, Definition]:
    """What each was started from. One that has ended meanwhile is left out."""
    answers = ask_keepers(host, holders, DESCRIBE, _ANSWER_S)
    if silent := [holder for holder in holders if holder not in answers]:
        left = {holder.job for holder in read_leases(host, with_queue=False).all_holders}
        if stuck := [holder for holder in silent if holder.job in left]:
            raise GpuyardError(
                f"the keeper of {named(key_of(stuck[0]))} does not answer, so nothing was changed. "
                f"Try again, or end it with `gpuyard queue cancel {stuck[0].pid}`."
            )
    return {one: msgspec.json.decode(answer, type=Definition) for one, answer in answers.items()}


def stop_replicas(host: Host, holders: Sequence[Holder]) -> None:
    """Side by side, and until their keepers have cleared up: an MPS daemon goes after the lease."""
    deputies = []
    for holder in (one for one in holders if one.keeper and one.manager):
        with suppress(psutil.Error):
            keeper = psutil.Process(holder.keeper)
            deputies += [one for one in (keeper, keeper.parent()) if one and is_apart(one)]
    end_jobs(host, holders)
    deadline = time.monotonic() + _TIDYING_S
    while (deputies := list(filter(is_alive, deputies))) and time.monotonic() < deadline:
        time.sleep(0.02)


def end_orphans(host: Host, project: Project, tell: Tell) -> None:
    """A replica whose keepers were both killed has no lease, but still has its port and memory."""
    marks = {str(Records(host, one).folder) for one in (project.id, project.unnamed_id)}
    found = {one: jobs_in(env) for mark in marks for one, env in with_variable(MARK, mark).items()}
    leased = {holder.job for holder in read_leases(host, with_queue=False).all_holders}
    if orphans := [process for process, jobs in found.items() if jobs and leased.isdisjoint(jobs)]:
        tell(f"Ending {counted(len(orphans), 'process')} of replicas that have lost their keepers.")
        end_processes(host, lambda: orphans)
