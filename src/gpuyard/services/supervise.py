"""Keeping replicas in the foreground: starting all or none, their output, and ending them."""

import os
import selectors
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from gpuyard.driver.node import Node
from gpuyard.host.caller import caller_uid
from gpuyard.host.signals import stop_on_signal
from gpuyard.model.errors import GpuyardError
from gpuyard.model.tell import Tell
from gpuyard.model.units import counted
from gpuyard.run.admit import check_image
from gpuyard.run.fairness.busy import Busy
from gpuyard.run.job import Job
from gpuyard.run.launch import Handle
from gpuyard.run.offers import NotInLayout
from gpuyard.run.request import Background
from gpuyard.run.start import launch_job
from gpuyard.services.replica import name_of

_SIGNAL_POLL_S = 0.1
_MAX_LINE = 1 << 16
_ENGINE_FAILED = (125, 126, 127)  # what Docker and Podman exit with when nothing has started


class _Printer:
    """One replica's output, with its name before each line."""

    def __init__(self, prefix: str) -> None:
        self._prefix, self._rest = prefix, b""

    def tell(self, text: str) -> None:
        with suppress(OSError):  # nobody reads it, which is no reason to drop the replicas
            for line in text.split("\n"):
                print(self._prefix + line, flush=True)

    def write(self, data: bytes) -> None:
        """No data is the end."""
        text = (self._rest + data).replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        *lines, self._rest = text.split(b"\n")
        if self._rest and (not data or len(self._rest) > _MAX_LINE):
            lines, self._rest = [*lines, self._rest], b""
        for line in lines:
            self.tell(line.decode(errors="replace"))


class _Replicas:
    """Those that this command has started. `failure` says which could not start, and why."""

    def __init__(self, node: Node, width: int, tell: Tell) -> None:
        self.handles: list[Handle] = []
        self.failure: tuple[str, str] | None = None
        self._node, self._width, self._tell = node, width, tell
        self._events = selectors.DefaultSelector()

    @property
    def alive(self) -> list[Handle]:
        return [handle for handle in self.handles if not handle.exited]

    def start(self, job: Job) -> None:
        printer, (reading, writing) = _Printer(f"{name_of(job):<{self._width}} | "), os.pipe()
        self._events.register(reading, selectors.EVENT_READ, partial(self._show, printer, reading))
        env = {"PYTHONUNBUFFERED": os.environ.get("PYTHONUNBUFFERED", "1"), **job.env}
        try:
            # In a session of its own: Ctrl-C is for `up`, which ends each replica in good order.
            job = replace(job, env=env, own_session=True)
            with job.claims[0]:
                (handle,) = launch_job(self._node, job, printer.tell)
            handle.start(writing)
        except (GpuyardError, OSError) as error:
            cause = error.cause if isinstance(error, Busy) else str(error)
            if isinstance(error, Busy | NotInLayout) and isinstance(job.request, Background):
                self._tell(f"warning: {name_of(job)} is left out, since {cause}")
            else:
                self.failure = name_of(job), cause
        else:
            self.handles.append(handle)
            self._events.register(handle, selectors.EVENT_READ, partial(self._hear, job, handle))
        os.close(writing)

    def step(self, limit_s: float = _SIGNAL_POLL_S) -> None:
        """Show what is new. A replica's last lines come before the word of its end."""
        ready = [key for key, _ in self._events.select(limit_s)]
        for key in sorted(ready, key=lambda key: isinstance(key.fileobj, Handle)):
            read: Callable[[], bool] = key.data
            if not read():
                self._events.unregister(key.fileobj)

    def stop(self) -> None:
        """End every replica, and what has outlived one, side by side."""
        if self.alive:
            self._tell(f"Stopping {counted(len(self.alive), 'replica')}.")
        for handle in self.handles:
            handle.stop()
        while not all(handle.ended for handle in self.handles):
            self.step()
        self.step(0)

    def _show(self, printer: _Printer, pipe: int) -> bool:
        printer.write(data := os.read(pipe, _MAX_LINE))
        if not data:
            os.close(pipe)
        return bool(data)

    def _hear(self, job: Job, handle: Handle) -> bool:
        had_exited = handle.exited
        handle.read()
        if handle.exited and not had_exited:
            self._tell(f"{name_of(job)} exited with {handle.exited.code}.")
            if job.container and handle.exited.code in _ENGINE_FAILED and not handle.exited.reason:
                self.failure = self.failure or (name_of(job), "see its lines above.")
        return not handle.ended


def keep_up(node: Node, jobs: Sequence[Job], tell: Tell) -> int:
    """Start all the claimed `jobs` or none, and stay until they have ended or a signal comes.

    One in the background that finds nothing to borrow is no reason to stop the others.
    """
    for job in {job.container.image: job for job in jobs if job.container}.values():
        check_image(node, job, lambda _: None, pull=True)  # no output is read during a pull
    if caller_uid() != os.getuid():  # a soft slice gives up root, which Docker's client needs
        jobs = sorted(jobs, key=lambda j: (j.engine != "docker", isinstance(j.request, Background)))
    replicas = _Replicas(node, max(len(name_of(job)) for job in jobs), tell)
    with stop_on_signal() as stop:
        try:
            for job in jobs:
                if not (stop.is_set() or replicas.failure):
                    replicas.start(job)
                    replicas.step(0)
            if replicas.handles and not (stop.is_set() or replicas.failure):
                tell(f"Started {counted(len(replicas.handles), 'replica')}. Ctrl-C stops them.")
            while replicas.alive and not (stop.is_set() or replicas.failure):
                replicas.step()
        finally:
            replicas.stop()
    if replicas.failure:
        name, cause = replicas.failure
        raise GpuyardError(f"{name} could not start, so the others were stopped: {cause}")
    has_failed = len(replicas.handles) < len(jobs) or any(h.wait().code for h in replicas.handles)
    return int(has_failed and not stop.is_set())
