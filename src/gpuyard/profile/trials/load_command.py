"""`try --load`: the command that gives a server its work."""

import signal
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from functools import partial

from gpuyard.host.caller import as_caller
from gpuyard.host.job import CannotStart
from gpuyard.model.errors import GpuyardError
from gpuyard.model.tell import Tell
from gpuyard.profile.rates import RateMeter

_RETRY_LOAD_S = 0.5


class LoadCommand:
    """Runs the load command: again while the server is not up, and again if `repeats`."""

    def __init__(
        self,
        argv: Sequence[str],
        env: Mapping[str, str],
        repeats: bool,
        meter: RateMeter,
        output: int,
        tell: Tell,
    ) -> None:
        self._argv, self._env, self._repeats = argv, env, repeats
        self._meter, self._output, self._tell = meter, output, tell
        self.since: float | None = None  # from when it has run without failing, by the wall clock
        self.took_s: float | None = None
        self.problem: GpuyardError | None = None
        self.pid: int | None = None
        self.has_failed = False

    @property
    def is_kept_waiting(self) -> bool:
        """Whether the server has yet to answer."""
        return self.took_s is None and (self.has_failed or not self._meter.is_ready)

    def drive(self, stop: threading.Event) -> None:
        """Until it has succeeded, or with `repeats` until `stop`."""
        while not stop.is_set() and (self._repeats or self.took_s is None):
            if not self._meter.is_ready:
                stop.wait(0.1)
                continue
            began, self.since = time.monotonic(), self.since or time.time()
            try:
                with subprocess.Popen(
                    self._argv,
                    stdin=subprocess.DEVNULL,
                    stdout=self._output,
                    stderr=self._output,
                    # This thread has signals blocked for the job's sake, and a child keeps that.
                    preexec_fn=partial(signal.pthread_sigmask, signal.SIG_SETMASK, ()),
                    **as_caller(self._env),
                ) as load:
                    self.pid = load.pid
            except OSError as error:
                self.problem = CannotStart(self._argv[0], error)
                return
            self.pid = None
            if load.returncode == 0:
                self.took_s = time.monotonic() - began
                continue
            if self.took_s is None and not stop.is_set():
                self.since = None
            if not stop.wait(_RETRY_LOAD_S) and not self.has_failed:
                self.has_failed = True
                self._tell(f"  --load exited with {load.returncode}; trying until the job answers")
                if line := self._meter.last_line:  # it may be a typo, and no wait
                    self._tell(f"  the last output: {line}")
