"""A job as its keeper has it: its processes, its lease, and the acts that the rules ask for."""

import os
import signal
import subprocess
import time
from contextlib import suppress
from typing import Any

import psutil
from msgspec.structs import replace

from gpuyard.host.descriptors import is_writable
from gpuyard.host.ending import signal_processes
from gpuyard.host.host import Host
from gpuyard.host.job import shell_code
from gpuyard.host.leases import Lease
from gpuyard.host.process_tree import descendants, is_apart, is_running, marked
from gpuyard.run.keeping.rules import Action, Publish
from gpuyard.run.spec import LaunchSpec

_CONTAINER_POLL_S = 1.0


class KeptJob:
    """`code` is the exit code of its first process, once known. Lines to it go to `output`."""

    def __init__(
        self, host: Host, spec: LaunchSpec, lease: Lease, pid: int, output: int | None
    ) -> None:
        self.code: int | None = None
        self.output = output
        self.has_children = True
        self._host, self._spec, self._lease = host, spec, lease
        self._first = self._shown = pid
        self._container_seen = 0.0
        self._was_killed = False
        self._signalled: list[psutil.Process] = []

    @property
    def pid(self) -> int:
        """The one on show."""
        return self._shown

    @property
    def last_code(self) -> int:
        """Once it has ended. Where both its status and its keeper are lost, it was killed."""
        return shell_code(-signal.SIGKILL) if self.code is None else self.code

    def follow(self, pid: int) -> None:
        """Its first process is this one now."""
        self._first = self._shown = pid
        self.code, self._was_killed, self._container_seen = None, False, 0.0

    def lives(self, ending: bool) -> bool:
        """Whether any of it is left. It reaps what has ended, and keeps a live pid on show."""
        self.has_children = self._reap()
        if self.code is None and self.has_children:
            return True
        # A container is no child of ours under Docker, and Podman's helpers outlive it.
        if self._spec.engine:
            self.has_children, lives = False, self._container_lives()
        else:
            children = psutil.Process().children() if self.has_children else ()
            self.has_children = not all(map(is_apart, children))
            lives = self.has_children or (ending and bool(marked(self._lease.job)))
        if lives and not is_running(self._shown):
            self._shown = next((process.pid for process in self._processes()), os.getpid())
            self.publish()
        return lives

    def act(self, action: Action) -> None:
        """Do what the rules have decided."""
        if isinstance(action, Publish):
            idle_since = round(time.time(), 1) if action.working is False else None
            self.publish(working=action.working, idle_since=idle_since)
        elif isinstance(action, signal.Signals):
            if action != signal.SIGCONT:  # which only follows another, to the same processes
                self._signalled = self._processes()
            signal_processes(self._host, self._signalled, action)
            if action == signal.SIGKILL and self._spec.engine and (left := self._containers()):
                self._ask_engine("kill", *left)
        else:
            self.write(f"gpuyard: {action}\n")

    def write(self, text: str) -> None:
        """To the job's terminal or log, unless that would block."""
        if self.output is not None and is_writable(self.output):
            with suppress(OSError):
                os.write(self.output, text.encode(errors="replace"))

    def publish(self, **terms: Any) -> None:
        """Change what its lease says."""
        self._lease.terms = replace(self._lease.terms, **terms)
        self._lease.name(self._lease.uid, self._shown)

    def _processes(self) -> list[psutil.Process]:
        return list(dict.fromkeys([*descendants(os.getpid()), *marked(self._lease.job)]))

    def _reap(self) -> bool:
        """Whether any child is left."""
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._first and self.code is None:
                    self.code = shell_code(os.waitstatus_to_exitcode(ended[1]))
                    self._was_killed = os.WIFSIGNALED(ended[1])
        except ChildProcessError:
            return False
        return True

    def _container_lives(self) -> bool:
        if time.monotonic() - self._container_seen < _CONTAINER_POLL_S:
            return True
        self._container_seen = time.monotonic()
        if self._containers():
            return True
        # A Podman that is killed leaves its container, whose name the next job may need.
        meant_to_go = self._was_killed and "--rm=false" not in self._spec.argv
        if meant_to_go and (left := self._containers("--all")):
            self._ask_engine("rm", "--force", *left)
        return False

    def _containers(self, *flags: str) -> list[str]:
        label = f"label={self._spec.label}"
        return self._ask_engine("ps", *flags, "--quiet", "--filter", label).split()

    def _ask_engine(self, *arguments: str) -> str:
        how = self._spec._replace(folder=None).popen_arguments()
        done = subprocess.run([str(self._spec.engine), *arguments], capture_output=True, **how)
        return str(done.stdout.decode(errors="replace"))
