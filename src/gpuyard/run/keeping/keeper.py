"""The keeper: a fork that starts a job and holds its lease until the last of it has ended.

A lease in gpuyard itself would end when gpuyard is killed, and outlast the job when it is
stopped. One that the job inherits would end when the job closes its files. The keeper adopts the
job's orphans, so it knows when all are gone. Its parent is a deputy, which holds the lease too,
continues the keeper if that is stopped, and takes over if it is killed:

    gpuyard → deputy → keeper → job
"""

import math
import os
import signal
import socket
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from gpuyard.host.descriptors import drop_inherited, is_pipe
from gpuyard.host.host import Host
from gpuyard.host.job import STDERR
from gpuyard.host.leases import Lease
from gpuyard.host.process_tree import adopt_orphans
from gpuyard.host.signals import outlast_signals
from gpuyard.host.wake import child_endings
from gpuyard.run.keeping.channel import START, Ending, Exited, Inbox, Started, receive, send
from gpuyard.run.keeping.kept_job import KeptJob
from gpuyard.run.keeping.observer import Observer
from gpuyard.run.keeping.restarter import Restarter
from gpuyard.run.keeping.rules import (
    IMPOSED_CODES,
    Publish,
    Reason,
    Rules,
    decide,
    first_state,
    wake_at,
)
from gpuyard.run.lending.lender import Lender
from gpuyard.run.parking.agents import Agents
from gpuyard.run.parking.parker import Parker
from gpuyard.run.spec import LaunchSpec

_POLL_S = 0.25  # for what is left of a job that has no child of ours, whose end would wake us


@dataclass
class Keeper:
    """A `tied` job ends when its starter does."""

    host: Host
    spec: LaunchSpec
    lease: Lease
    rules: Rules
    observer: Observer
    starter: socket.socket
    tied: bool
    agents: Agents | None
    parker: Parker | None
    lender: Lender | None
    restarter: Restarter | None

    def be_the_deputy(self) -> None:
        """In a fork of gpuyard. It returns in the last of the two, once the lease is free."""
        outlast_signals()
        adopt_orphans()
        if self.spec.own_session:  # not by the job itself, which could then make no other
            os.setsid()
        deputy, (from_keeper, to_deputy) = os.getpid(), socket.socketpair(type=self.starter.type)
        if not (keeper := os.fork()):
            self._be_the_keeper(to_deputy)
            if os.getppid() == deputy:
                os.kill(deputy, signal.SIGCONT)
                os._exit(0)
        else:
            to_deputy.close()
            output = None if is_pipe(STDERR) else os.dup(STDERR)
            output = self.restarter.output if self.restarter else output
            if not self.spec.own_session:
                os.setsid()
            drop_inherited()
            while os.WIFSTOPPED(status := os.waitpid(keeper, os.WUNTRACED)[1]):
                os.kill(keeper, signal.SIGCONT)
            if status:
                self._take_over(from_keeper, output)
        self.lease.release()

    def _be_the_keeper(self, to_deputy: socket.socket) -> None:
        adopt_orphans()
        words, given, _, _ = socket.recv_fds(self.starter, len(START), 1)
        if words != START:
            return
        output = os.dup(given[0] if given else STDERR)
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output} if given else {}
        for descriptor in given:
            if self.tied and is_pipe(descriptor):
                # With its reader killed, a job would die of SIGPIPE before it had saved its work.
                with suppress(OSError):
                    os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY | os.O_NONBLOCK)
            os.close(descriptor)
        try:
            if self.restarter:
                pid, output = self.restarter.spawn(), self.restarter.output
            else:
                self._job = self.spec.spawn(close_fds=False, **streams)
                pid = self._job.pid
        except OSError as error:
            send(self.starter, Started(errno=error.errno or 0))
            return
        send(to_deputy, Started(pid))
        os.setsid()
        drop_inherited()
        kept = KeptJob(self.host, self.spec, self.lease, pid, output)
        kept.publish(keeper=os.getpid())
        send(self.starter, Started(pid))
        self._watch(kept, None, to_deputy)

    def _take_over(self, from_keeper: socket.socket, output: int | None) -> None:
        told: dict[type, Any] = {
            type(event): event for event in iter(lambda: receive(from_keeper), None)
        }
        pid = told[Started].pid if Started in told else os.getpid()  # killed as it started the job
        kept = KeptJob(self.host, self.spec, self.lease, pid, output)
        kept.code = told[Exited].code if Exited in told else None
        kept.publish(keeper=os.getpid())
        if Started in told:
            send(self.starter, told[Started])
        self._watch(kept, told[Ending].reason if Ending in told else None)

    def _watch(self, kept: KeptJob, ending_for: Reason | None, *deputy: socket.socket) -> None:
        """Observe, decide and act, until nothing of the job is left."""
        agents, parker, lender, restarter = self.agents, self.parker, self.lender, self.restarter
        definition = restarter.service.definition if restarter else ""
        inbox = Inbox(self.lease.listeners, self.starter, self.lease.uid, self.tied, definition)
        state = first_state(self.rules, time.monotonic(), ending_for)
        endings, told, ready = child_endings(), False, list[int]()
        self._start_parts(kept, ending=bool(ending_for))
        while True:
            is_running = state.phase == "running"
            lives = self._lives(kept, is_running, ready)
            given_up = bool(restarter and restarter.tries.gave_up)
            # What is being ended is reported only once all of it has gone, and so is a service.
            if not lives or (kept.code is not None and is_running and not (told or restarter)):
                reason = state.reason or ("failing" if given_up else None)
                exited = Exited(IMPOSED_CODES.get(reason, kept.last_code), reason, lives)
                self._report(kept, exited, *deputy)
                told = True
            if not lives:
                return
            due = min(wake_at(state, self.rules), parker.wake_at() if parker else math.inf)
            due = min(due, lender.due if lender else math.inf)
            if restarter and is_running:
                due = 0 if given_up else min(due, restarter.tries.due)
            limit_s = min(due - time.monotonic(), math.inf if kept.has_children else _POLL_S)
            parts = (agents, parker, lender, restarter)
            others = [one for part in parts if part for one in part.sockets]
            seen, ready = inbox.wait(endings, others, limit_s)
            if agents:
                agents.read(ready)
            if state.phase == "running" and time.monotonic() >= state.due:
                look = self.observer.look()
                seen = seen._replace(look=parker.take_in(look) if parker else look)
            if lender:
                lender.step(ready, seen.look)
            seen = seen._replace(unfit=parker.unfit if parker else None, given_up=given_up)
            state, actions = decide(state, seen, self.rules, time.monotonic())
            if deputy and state.reason and state.reason != ending_for:
                ending_for = state.reason
                send(deputy[0], Ending(ending_for))
            for action in actions:
                if not (isinstance(action, Publish) and parker and parker.shows_idleness):
                    kept.act(action)
            if parker:
                parker.step(ready, ending=state.phase != "running")

    def _start_parts(self, kept: KeptJob, ending: bool) -> None:
        for part in (self.restarter, self.lender, self.parker):
            if part:
                part.start(kept)
        if self.parker:
            self.parker.step((), ending)

    def _lives(self, kept: KeptJob, is_running: bool, ready: list[int]) -> bool:
        """A service also lives between its runs."""
        if self.restarter and is_running:
            if self.restarter.tries.phase == "pausing":
                self.observer.know_servers(())
            return self.restarter.step(ready)
        if self.restarter:
            self.restarter.stop_probing()
        return kept.lives(ending=not is_running)

    def _report(self, kept: KeptJob, exited: Exited, *deputy: socket.socket) -> None:
        if self.restarter:
            self.restarter.end(exited)
        if self.lease.terms.detached and not exited.outlived:
            kept.write("\n")  # the job's last line may lack its end
            kept.act(f"the job has ended, with exit code {exited.code}.")
        if exited.outlived and kept.output is not None and is_pipe(kept.output):
            os.close(kept.output)  # gpuyard returns now, and its reader must see the end
            kept.output = None
        for channel in (*deputy, self.starter):
            send(channel, exited)
        if self.tied and exited.reason not in (None, "stopped") and self.lease.terms.starter:
            with suppress(OSError):  # it holds the lease too, and cannot let go while stopped
                os.kill(self.lease.terms.starter, signal.SIGCONT)
