"""The jobs on a device, each once: a lease with its processes, or a process outside any lease."""

import os
import time
from collections.abc import Sequence
from typing import NamedTuple

from gpuyard.host.host import Host
from gpuyard.host.leases import read_leases
from gpuyard.host.socket_names import bound_names
from gpuyard.model.gpu import Device, Process
from gpuyard.model.lease import Holder, Leases

_FRESH_S = 5.0  # a job's command, and whether a waiter is stopped, change without a new name
_MOST_REMEMBERED = 4096


class Occupant(NamedTuple):
    """A lease and any number of its processes, or no lease and one process."""

    holder: Holder | None
    processes: tuple[Process, ...]


class Occupancy:
    """The node's `leases` as of the last `refresh`. It is cheap to ask again and again."""

    def __init__(self, host: Host) -> None:
        self.leases = Leases()
        self._host = host
        self._names: frozenset[str] = frozenset()
        self._read = 0.0
        self._found: dict[tuple[int, float | None, str], Holder | None] = {}
        self._no_strays: dict[int, None] = {}  # pids of leased processes and of MPS servers

    def refresh(self) -> None:
        """Read the leases again, if they may have changed."""
        names, now = bound_names(self._host), time.monotonic()
        stale = bool(names) and now - self._read > _FRESH_S
        if names != self._names or stale or len(self._found) > _MOST_REMEMBERED:
            self.leases, self._names, self._read = read_leases(self._host), names, now
            self._found = {}

    def on(self, device: Device, processes: Sequence[Process] | None) -> list[Occupant]:
        """Leases first. An MPS server or a display is no job; a GPU under MIG has its slices'."""
        jobs = [process for process in processes or () if self._is_job(process)]
        divided = device.gpu.mig_enabled and device.instance is None
        holders = self.leases.holders(device) if self.leases.held and not divided else ()
        if not holders:
            return [Occupant(None, (process,)) for process in jobs]
        owners = {process: self._holder(process, device, holders) for process in jobs}
        leased = [Occupant(h, tuple(p for p in jobs if owners[p] == h)) for h in holders]
        return leased + [Occupant(None, (p,)) for p in jobs if owners[p] is None]

    def _is_job(self, process: Process) -> bool:
        """One that ends while we look has lost its name or its lease, and must not seem a stray."""
        if process.display:
            return False
        if process.is_mps_server:
            self._remember(process.pid)
            return False
        if process.pid not in self._no_strays:
            return True
        return process.command is not None and os.path.exists(f"/proc/{process.pid}")

    def _remember(self, pid: int) -> None:
        self._no_strays.pop(pid, None)
        self._no_strays[pid] = None
        if len(self._no_strays) > _MOST_REMEMBERED:
            del self._no_strays[next(iter(self._no_strays))]

    def _holder(self, process: Process, device: Device, holders: Sequence[Holder]) -> Holder | None:
        from gpuyard.host.tracing import holder_of  # late, since psutil would slow every `status`

        if process.command is None and len(holders) == 1 and not holders[0].memory_bytes:
            return holders[0]  # /proc hides it, and the whole device is one job's
        key = (process.pid, process.started, device.label)
        if key not in self._found:
            self._found[key] = holder_of(process, holders)
            if self._found[key]:
                self._remember(process.pid)
        return self._found[key]
