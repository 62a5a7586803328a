"""Looking at a job on its devices, for the keeper's rules."""

import os
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pynvml

from gpuyard.driver.node import Node
from gpuyard.host import mps
from gpuyard.host.marker import change_under_way
from gpuyard.host.process_tree import ancestry, cpu_s, jobs_in
from gpuyard.model.errors import GpuyardError
from gpuyard.model.gpu import Device, held_bytes, usable_devices
from gpuyard.run.keeping.activity import activity_of, is_working
from gpuyard.run.keeping.rules import Look
from gpuyard.run.request import Grant

_AT_REST = 0.002  # of a CPU: CUDA's own threads wake now and then


class Observer:
    """`pipes` is the MPS daemon's folder, and `mark` the id of a job that has a container."""

    def __init__(
        self, node: Node, grant: Grant, pipes: Path | None, mark: str | None, with_dcgm: bool
    ) -> None:
        self._node, self._grant, self._pipes, self._mark = node, grant, pipes, mark
        self._with_dcgm = with_dcgm
        self._looked = time.monotonic()
        self._cpu_s: float | None = 0.0
        self._servers: set[int] = set()
        self._capped: set[int] = set()

    def look(self) -> Look:
        """All is unknown while the driver fails, or the partitions are being changed."""
        look = None
        with suppress(GpuyardError, OSError, pynvml.NVMLError):
            look = None if change_under_way(self._node.host) else self._look()
        self._node.release(keep_facts=bool(look))  # a connection would block a change of MIG mode
        self._looked = time.monotonic()
        return look or Look()

    def _look(self) -> Look | None:
        gpus = [self._node.gpu(index) for index in {d.gpu.index for d in self._grant.devices}]
        uuids = {device.uuid for device in self._grant.devices}
        devices = [device for device in usable_devices(gpus) if device.uuid in uuids]
        if len(devices) < len(self._grant.devices):
            return None
        every = [process for device in devices for process in device.jobs]
        # On a device that it has alone, a process that we cannot trace may be its own.
        ours = [process for process in every if not self._grant.caps or self._traces(process.pid)]
        pids, passed_s = {process.pid for process in ours}, time.monotonic() - self._looked
        used_cpu = len(ours) < len(every) and self._has_used_cpu(pids, passed_s)
        since = time.time() - passed_s
        activities = (activity_of(self._node, one, since, self._with_dcgm) for one in devices)
        states = {is_working(activity, pids, used_cpu) for activity in activities}
        working = True if True in states else None if None in states else False
        if self._pipes is None:
            return Look(working)
        if pids - self._capped:
            self._capped.update(mps.clients(self._node.host, self._pipes) or ())
        uncapped, dead = frozenset(pids - self._capped), not self._serves(devices[0], self._pipes)
        return Look(working, len(pids), held_bytes(ours), uncapped, dead)

    def _traces(self, pid: int) -> bool:
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            return os.getpid() in ancestry(process) or self._mark in jobs_in(process.environ())
        return False

    def _has_used_cpu(self, pids: set[int], passed_s: float) -> bool:
        before_s, self._cpu_s = self._cpu_s, cpu_s(pids)
        if before_s is None or self._cpu_s is None:
            return True
        return abs(self._cpu_s - before_s) > _AT_REST * passed_s

    def _serves(self, device: Device, pipes: Path) -> bool:
        """The driver's list is at hand, so the daemon is asked only if its server is not on it."""
        if any(process.pid in self._servers for process in device.processes or ()):
            return True
        found = mps.servers(self._node.host, pipes)
        if found is None or (self._servers and self._servers.isdisjoint(found)):
            return False
        self._servers = set(found)
        return True
