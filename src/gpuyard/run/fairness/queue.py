"""`queue`: who holds what, who waits, and what runs outside any lease."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import psutil

from gpuyard.host.process_tree import jobs_in
from gpuyard.model.gpu import Device, Gpu, Process, usable_devices
from gpuyard.model.lease import Holder, Leases

_FIRST_LOOK_S = 3.0  # until its keeper has looked, a job with no process has been idle throughout
_STARTED_WITHIN_S = 2.0  # a start counts from the boot, whose time is in whole seconds


def holder_of(process: Process, holders: Sequence[Holder]) -> Holder | None:
    """The lease, of those on its device, that a process runs under."""
    if not holders:
        return None
    line, jobs = {process.pid}, []
    with suppress(psutil.Error):
        found = psutil.Process(process.pid)
        line |= {parent.pid for parent in found.parents()}
        jobs = jobs_in(found.environ())
    for holder in holders:
        # A container is no descendant of its keeper, and another user's variables are hidden.
        alone_in_container = process.container and not holder.memory_bytes
        if {holder.keeper, holder.pid} & line or holder.job in jobs or alone_in_container:
            return holder
    return None


def unleased(gpus: Sequence[Gpu], leases: Leases) -> list[tuple[Device, Process]]:
    """What runs on the GPUs outside any lease, and so outside the policy."""
    return [
        (device, process)
        for device in usable_devices(gpus)
        for process in device.jobs
        if holder_of(process, leases.holders(device)) is None
    ]


def strays_on(device: Device, holders: Sequence[Holder]) -> tuple[Process, ...]:
    """Its jobs that are surely none of the `holders`'.

    A hidden or contained one cannot be traced, so it is a stray only if it was there before them.
    """
    if not holders:
        return device.jobs
    first_lease = min(holder.since or 0 for holder in holders) - _STARTED_WITHIN_S

    def is_stray(job: Process) -> bool:
        traceable = job.command and not job.container
        older = job.started is not None and job.started < first_lease
        return bool(traceable or older) and holder_of(job, holders) is None

    return tuple(filter(is_stray, device.jobs))


def queue_json(gpus: Sequence[Gpu], leases: Leases, now: float) -> dict[str, Any]:
    """`idle_s` is 0 while a job works, and null where that is unknown."""
    return {
        "holders": [
            holder.as_json()
            | {
                "devices": [d.label for d in devices],
                "ends": holder.ends,
                "idle_s": _idle_s(holder, devices, now),
            }
            for holder, devices in leases.jobs(usable_devices(gpus)).items()
        ],
        "waiting": leases.queue_json(),
        "unleased": [
            {
                "device": device.label,
                "user": process.user,
                "pid": process.pid,
                "command": process.command,
                "since": process.started,
                "memory_bytes": process.memory_bytes,
            }
            for device, process in unleased(gpus, leases)
        ],
    }


def _idle_s(holder: Holder, devices: Sequence[Device], now: float) -> float | None:
    idle_s = holder.idle_s(now)
    if idle_s is None and holder.since and not any(device.may_have_jobs for device in devices):
        return round(max(0, now - holder.since), 1) if now - holder.since < _FIRST_LOOK_S else None
    return None if idle_s is None else round(idle_s, 1)
