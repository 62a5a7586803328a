"""The part of a keeper that runs a service: it observes, and acts on `restarts.py`."""

import mmap
import os
import pickle
import socket
import subprocess
import time
from collections.abc import Collection
from contextlib import suppress

from gpuyard.host.job import STDERR, CannotStart
from gpuyard.host.leases import Lease
from gpuyard.host.log import LogPipe
from gpuyard.host.ports import Listener, listeners
from gpuyard.model.errors import GpuyardError
from gpuyard.run.keeping import restarts
from gpuyard.run.keeping.channel import Exited
from gpuyard.run.keeping.kept_job import KeptJob
from gpuyard.run.keeping.readiness import Probe
from gpuyard.run.keeping.restarts import Run, Step, Tries
from gpuyard.run.keeping.service import Outcome, Service
from gpuyard.run.spec import LaunchSpec

_STDOUT = 1
_MEMO_BYTES = 1 << 16


class Restarter:
    """Make it before the keeper is forked, so that the deputy has the same output and memo."""

    def __init__(self, service: Service, spec: LaunchSpec, lease: Lease) -> None:
        self.service, self._spec, self._lease = service, spec, lease
        self._log = LogPipe(service.log) if service.log else None
        streams = (self._log.sink,) * 2 if self._log else (_STDOUT, STDERR)
        self._stdout, self.output = map(os.dup, streams)
        self._memo = mmap.mmap(-1, _MEMO_BYTES)
        self._state = restarts.started(Tries(0), service.endpoint, time.monotonic())
        self._pid, self._strangers = 0, list[Listener]()
        self._probe: Probe | None = None
        self._remember()

    @property
    def descriptors(self) -> list[int]:
        """What a keeper must keep open."""
        return [self._stdout, self.output, *([self._log.source] if self._log else [])]

    @property
    def sockets(self) -> list[socket.socket]:
        """Those that bring news."""
        return [self._probe.socket] if self._probe else []

    @property
    def tries(self) -> Tries:
        """How the service stands."""
        return self._state

    def close(self) -> None:
        """Let go of its output, in this process."""
        os.close(self._stdout)
        os.close(self.output)
        if self._log:
            self._log.close()

    def spawn(self) -> int:
        """Start its command, and give the pid. Raises OSError."""
        if endpoint := self.service.endpoint:
            self._strangers = [one for one in listeners() if one.port == endpoint.port]
        process = self._spec.spawn(
            stdin=subprocess.DEVNULL, stdout=self._stdout, stderr=self.output
        )
        process.returncode = 0  # the keeper reaps it, and `subprocess` must not try to
        self._pid = process.pid
        self._state = restarts.started(self._state, endpoint, time.monotonic())
        self._remember()
        return self._pid

    def start(self, kept: KeptJob) -> None:
        """In the keeper, or in the deputy that takes over."""
        self._kept = kept
        self._state, self._pid, self._strangers = pickle.loads(self._memo)
        kept.follow(self._pid or kept.pid)
        if self._log:
            self._log.start()

    def step(self, ready: Collection[int]) -> bool:
        """Do what is due. False once nothing of the service is left, and it is not to come back."""
        kept, before = self._kept, self._state
        lives = before.phase != "pausing" and kept.lives(ending=before.phase == "clearing")
        answers = self._probe is not None and self._probe.socket.fileno() in ready
        run = Run(kept.code if lives else kept.last_code, lives, answers)
        rules = self.service.restart, self.service.endpoint
        self._state, actions = restarts.decide(before, run, *rules, time.monotonic())
        for action in actions:
            if isinstance(action, str):
                self._tell(action)
            elif action is not Step.START:
                kept.act(action)
            elif not self._restart():
                return self.step(())
        if self._state != before:
            self._remember()
        self._show()
        return lives or self._state.phase != "over"

    def stop_probing(self) -> None:
        """Once it is ready, has failed, or is being ended."""
        if self._probe:
            self._probe.close()
        self._probe = None

    def end(self, exited: Exited) -> None:
        """Leave word of how it ended."""
        if not self._state.gave_up:
            self._tell("stopped." if exited.reason else f"exited with {exited.code}.")
        if self._log:
            self._log.flush()
        with suppress(OSError, GpuyardError):
            self.service.on_end(Outcome(self._kept.last_code, exited.reason))

    def _tell(self, line: str) -> None:
        if self._log:
            self._log.end_line()
        self._kept.act(line)

    def _restart(self) -> bool:
        try:
            self._kept.follow(self.spawn())
        except OSError as error:
            failure = CannotStart(self._spec.argv[0], error)
            self._tell(str(failure))
            self._kept.code = failure.exit_code
            return False
        return True

    def _show(self) -> None:
        state, terms, endpoint = self._state, self._lease.terms, self.service.endpoint
        if state.phase != "starting":
            self.stop_probing()
        elif endpoint and not self._probe:
            self._probe = Probe(endpoint, self._strangers)
        phase = "restarting" if state.phase in ("clearing", "pausing") else state.phase
        if phase != "over" and (phase, state.restarts) != (terms.phase, terms.restarts):
            self._kept.publish(phase=phase, restarts=state.restarts)

    def _remember(self) -> None:
        memo = pickle.dumps((self._state, self._pid, self._strangers))
        self._memo[: len(memo)] = memo
