"""Keeping replicas in the foreground: starting all or none, their output, and ending them."""

import os
import selectors
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import NoReturn

from gpuyard.driver.node import Node
from gpuyard.host.job import caller_uid, shell_code
from gpuyard.host.leases import read_leases
from gpuyard.host.signals import stop_on_signal
from gpuyard.model.errors import GpuyardError
from gpuyard.model.tell import Tell
from gpuyard.model.units import counted
from gpuyard.run.acquire import TO_QUEUE
from gpuyard.run.fairness.cancel import cancel
from gpuyard.run.start import DeviceRun, run_on_devices
from gpuyard.services.replica import claim_replica
from gpuyard.ui.terminal import plain, say

_POLL_S = 0.1
_MAX_LINE = 1 << 16
_ENGINE_FAILED = (125, 126, 127)  # what Docker and Podman exit with when nothing has started


class _Child:
    """A fork that is one replica's `gpuyard run`."""

    def __init__(self, node: Node, run: DeviceRun, others: Sequence["_Child"]) -> None:
        self.run, self.name = run, f"{run.terms.workload}/{run.terms.replica}"
        self.started = self.outlived = False
        self.code: int | None = None
        self.rest = b""
        self.output, output = os.pipe()
        self.news, news = os.pipe()
        sys.stdout.flush()
        self.pid = os.fork()
        if self.pid == 0:
            for child in (self, *others):
                with suppress(OSError):  # one that has ended has closed it
                    os.close(child.output)
            self._be_the_replica(node, output, news)
        os.close(output)
        os.close(news)

    def _be_the_replica(self, node: Node, output: int, news: int) -> NoReturn:
        code = 1
        try:
            os.setsid()  # Ctrl-C is for `up`, which ends each replica in good order
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                signal.signal(number, signal.SIG_DFL)
            for descriptor, source in enumerate((os.open(os.devnull, os.O_RDONLY), output, output)):
                os.dup2(source, descriptor)
            os.close(output)
            os.environ.setdefault("PYTHONUNBUFFERED", "1")
            claim = claim_replica(
                node.host, str(self.run.terms.workload), self.run.terms.replica or 0
            )
            if claim is None:
                raise GpuyardError("another command has just started this replica.")
            code = run_on_devices(node, self.run, say, lambda: _tell_started(news))
        except (GpuyardError, OSError) as error:
            say(f"error: {error}".removesuffix(TO_QUEUE))  # `up --wait` is for the MIG change
        finally:
            os._exit(code)


def _tell_started(news: int) -> None:
    os.write(news, b".")


class _Set:
    """The replicas that this command has started."""

    def __init__(self, node: Node, width: int, tell: Tell) -> None:
        self._node, self._width, self._tell = node, width, tell
        self.children: list[_Child] = []
        self._pipes = selectors.DefaultSelector()

    @property
    def alive(self) -> list[_Child]:
        return [child for child in self.children if child.code is None]

    @property
    def not_started(self) -> list[_Child]:
        return [
            child
            for child in self.children
            if child.code is not None
            and (not child.started or (child.run.container and child.code in _ENGINE_FAILED))
        ]

    def start(self, run: DeviceRun) -> _Child:
        child = _Child(self._node, run, [c for c in self.children if c.output >= 0])
        self.children.append(child)
        for pipe in (child.output, child.news):
            self._pipes.register(pipe, selectors.EVENT_READ, child)
        return child

    def follow(self, goes_on: Callable[[], object]) -> None:
        """Show output and endings while `goes_on` says so."""
        while goes_on():
            self._read(_POLL_S)
            for child in self.alive:
                pid, status = os.waitpid(child.pid, os.WNOHANG)
                if pid:
                    self._read(0)
                    child.code = shell_code(os.waitstatus_to_exitcode(status))
                    child.outlived = child.started and bool(self._pids_of([child]))
                    self._tell(f"{plain(child.name)} exited with {child.code}.")

    def stop(self) -> None:
        """End every replica, and what has outlived one, side by side."""
        for child in self.alive:
            if not child.started:
                os.kill(child.pid, signal.SIGTERM)
        jobs = self._pids_of(
            [c for c in self.children if c.outlived or (c.started and c.code is None)]
        )
        with ThreadPoolExecutor(max(1, len(jobs))) as pool:
            endings = [pool.submit(cancel, self._node.host, pid) for pid in jobs]
            self.follow(lambda: not all(ending.done() for ending in endings))
        for child in self.alive:
            # One that was starting meanwhile. The others wait for their MPS daemon to go.
            if not child.started or self._pids_of([child]):
                os.kill(child.pid, signal.SIGTERM)
        self.follow(lambda: self.alive)

    def _pids_of(self, children: Sequence[_Child]) -> set[int]:
        """By their leases, which show a live process of each."""
        names = {(child.run.terms.workload, child.run.terms.replica) for child in children}
        holders = (holder for held in read_leases(self._node.host).held.values() for holder in held)
        uids = (caller_uid(), os.getuid())
        return {
            h.pid for h in holders if h.pid and h.uid in uids and (h.workload, h.replica) in names
        }

    def _read(self, timeout_s: float) -> None:
        for key, _ in self._pipes.select(timeout_s):
            child, data = key.data, os.read(key.fd, _MAX_LINE)
            if key.fd == child.news and data:
                child.started = True
            elif key.fd == child.output:
                self._show(child, data)
            if not data or key.fd == child.news:
                self._pipes.unregister(key.fd)
                os.close(key.fd)
                child.output, child.news = (
                    -1 if fd == key.fd else fd for fd in (child.output, child.news)
                )

    def _show(self, child: _Child, data: bytes) -> None:
        *lines, child.rest = (
            (child.rest + data).replace(b"\r\n", b"\n").replace(b"\r", b"\n").split(b"\n")
        )
        if child.rest and (not data or len(child.rest) > _MAX_LINE):
            lines, child.rest = [*lines, child.rest], b""
        prefix = f"{plain(child.name):<{self._width}} | "
        with suppress(OSError):  # nobody reads it, which is no reason to drop the replicas
            for line in lines:
                print(prefix + line.decode(errors="replace"), flush=True)


def keep_up(node: Node, runs: Sequence[DeviceRun], tell: Tell) -> int:
    """Start all of `runs` or none, and stay until they have ended or a signal comes."""
    node.release()
    width = max(len(plain(f"{run.terms.workload}/{run.terms.replica}")) for run in runs)
    replicas = _Set(node, width, tell)
    with stop_on_signal() as stop:
        try:
            for run in runs:
                if not (stop.is_set() or replicas.not_started):
                    child = replicas.start(run)
                    replicas.follow(partial(_is_starting, child, stop))
            if not (stop.is_set() or replicas.not_started):
                tell(f"Started {counted(len(runs), 'replica')}. Ctrl-C stops them.")
            replicas.follow(lambda: replicas.alive and not (stop.is_set() or replicas.not_started))
            failed, codes = replicas.not_started, [child.code for child in replicas.children]
        finally:
            if replicas.alive:
                tell(f"Stopping {counted(len(replicas.alive), 'replica')}.")
            replicas.stop()
    if failed:
        raise GpuyardError(
            f"{failed[0].name} could not start, so the others were stopped. See its lines above."
        )
    return 0 if stop.is_set() else int(any(codes))


def _is_starting(child: _Child, stop: threading.Event) -> bool:
    return child.code is None and not child.started and not stop.is_set()
