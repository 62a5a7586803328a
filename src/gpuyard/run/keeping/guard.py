"""What a keeper watches for while its job runs: the time, idleness, and the caps."""

import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil
import pynvml

from gpuyard.driver.node import Node
from gpuyard.host.marker import change_under_way
from gpuyard.model.caps import Caps
from gpuyard.model.errors import GpuyardError
from gpuyard.model.gpu import Device, usable_devices
from gpuyard.model.units import format_duration
from gpuyard.run.fairness.policy import Limits
from gpuyard.run.keeping.activity import glance_at, is_working
from gpuyard.run.keeping.caps_check import CapsCheck
from gpuyard.run.keeping.kept_job import KeptJob

OUT_OF_TIME = 124  # as timeout(1) exits
_LOOK_EVERY_S = 10.0  # the driver keeps its samples of processes for a little longer
_SOFT_LOOK_EVERY_S = 2.0
_LEAST_LOOK_S = 0.5
_LOOKS_IN_A_LIMIT = 20
_MOST_NOTICE_S = 300
_AT_REST = 0.002  # of a CPU: CUDA's own threads wake now and then


def notice_s(limit_s: float) -> float:
    """How long before a limit the job is warned."""
    return min(_MOST_NOTICE_S, limit_s / 4)


class Guard:
    """Call it often. `pipes` is the MPS daemon's folder, for a soft slice of `caps`."""

    def __init__(
        self,
        node: Node,
        devices: Sequence[Device],
        limits: Limits,
        caps: Caps | None,
        pipes: Path | None,
    ) -> None:
        self._node, self._devices, self._limits = node, devices, limits
        self._shares = caps is not None
        self._check_caps = None
        if caps and pipes:
            self._check_caps = CapsCheck(node.host, caps, pipes, limits.grace_s)
        self._every_s = _SOFT_LOOK_EVERY_S if pipes else _LOOK_EVERY_S
        if limits.idle_s:
            self._every_s = min(
                self._every_s, max(_LEAST_LOOK_S, limits.idle_s / _LOOKS_IN_A_LIMIT)
            )
        self._started = self._looked = time.monotonic()
        self._due = self._started + min(self._every_s, _SOFT_LOOK_EVERY_S)
        self._idle_from: float | None = None
        self._cpu_s = 0.0
        self._warned_at: float | None = None

    def __call__(self, job: KeptJob) -> None:
        self._check_time(job)
        if time.monotonic() < self._due:
            return
        working = None
        try:
            if not change_under_way(self._node.host):
                working = self._look(job)
        except (GpuyardError, OSError, pynvml.NVMLError):
            pass  # the job's activity is then unknown
        finally:
            self._node.release()  # an open connection would block a change of MIG mode
        self._looked = time.monotonic()
        self._due = self._looked + self._every_s
        self._check_idleness(job, working)

    def _check_time(self, job: KeptJob) -> None:
        if limit_s := self._limits.time_s:
            left_s, limit = self._started + limit_s - time.monotonic(), format_duration(limit_s)
            if left_s <= notice_s(limit_s):
                left = format_duration(max(0, left_s))
                job.tell_once("time", f"warning: the job's time limit of {limit} ends in {left}.")
            if left_s <= 0:
                job.tell_once("timed out", f"ending the job: its time limit of {limit} is up.")
                job.end(OUT_OF_TIME, self._limits.grace_s)

    def _look(self, job: KeptJob) -> bool | None:
        gpus = [self._node.gpu(index) for index in {device.gpu.index for device in self._devices}]
        uuids = {device.uuid for device in self._devices}
        devices = [device for device in usable_devices(gpus) if device.uuid in uuids]
        if len(devices) < len(self._devices):
            return None
        ours = {process.pid: process for process in job.processes()}
        on_gpu = [ours[p.pid] for device in devices for p in device.jobs if p.pid in ours]
        # On a device that it has alone, a process that we cannot trace may be its own.
        own_pids = {*ours, *(p.pid for d in devices for p in d.jobs if not self._shares)}
        if self._check_caps:
            self._check_caps(job, devices[0], {process.pid for process in on_gpu})
        passed_s = time.monotonic() - self._looked
        before_s, self._cpu_s = self._cpu_s, sum(map(_cpu_s, on_gpu))
        used_cpu = abs(self._cpu_s - before_s) > _AT_REST * passed_s
        states = {
            is_working(
                glance_at(self._node, device, time.time() - passed_s, bool(self._limits.idle_s)),
                own_pids,
                used_cpu,
            )
            for device in devices
        }
        if True in states:
            return True
        return None if None in states else False

    def _check_idleness(self, job: KeptJob, working: bool | None) -> None:
        if working != job.lease.terms.working:
            self._idle_from = self._looked if working is False else None
            self._warned_at = None
            job.publish(
                working=working, idle_since=round(time.time(), 1) if working is False else None
            )
        limit_s = self._limits.idle_s
        if not limit_s or self._idle_from is None:
            return
        idle_s = self._looked - self._idle_from
        idle = f"the job has not used its GPU for {format_duration(idle_s)}"
        notice = notice_s(limit_s) if self._limits.ends_idle else 0
        if idle_s < limit_s - notice:
            return
        if self._warned_at is None:
            self._warned_at = time.monotonic()
            advice = "End it if it is done: others may wait."
            if self._limits.ends_idle:
                advice = f"Unless it does within {format_duration(notice)}, it is ended."
            job.tell(f"warning: {idle}. {advice}")
        elif self._limits.ends_idle and self._looked - self._warned_at >= notice:
            job.tell(f"{idle}, which is over the policy's idle limit: ending it.")
            job.end(OUT_OF_TIME, self._limits.grace_s)


def _cpu_s(process: psutil.Process) -> float:
    """From the scheduler's own count, which is finer than the clock's ticks."""
    nanoseconds = 0
    for file in Path(f"/proc/{process.pid}/task").glob("*/schedstat"):
        with suppress(OSError):  # a thread that has ended
            nanoseconds += int(file.read_text().split()[0])
    return nanoseconds / 1e9 or time.monotonic()  # without that count, never at rest
