"""Who holds a device, as labels: a series for each pod or Slurm job, as dcgm-exporter has."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from gpuyard.exporter.settings import Settings
from gpuyard.host.occupants import Occupant
from gpuyard.model.gpu import Device, Process
from gpuyard.ui.terminal import plain
from gpuyard.usage.attribution import ONLY_PARKED, UNKNOWN_USER

if TYPE_CHECKING:
    from gpuyard.exporter.kubelet import Allocation

_REPLICA = re.compile(r"(.*?)(?:(?:::|/vgpu)(\d+))?", re.DOTALL)
_RESOURCES = ("nvidia.com/gpu", "nvidia.com/mig-")  # also when renamed, as `gpu.shared`
_POD_LABELS = ("pod", "namespace", "container")
_OLD_POD_LABELS = ("pod_name", "pod_namespace", "container_name")
_MOST_JOB_BYTES = 4096


class HolderSeries(NamedTuple):
    """The labels of one series of a device, and the processes that go with them."""

    labels: dict[str, str]
    processes: tuple[Process, ...]


def holders_on(
    device: Device,
    occupants: Sequence[Occupant],
    allocations: Iterable["Allocation"],
    settings: Settings,
) -> list[HolderSeries]:
    """At least one. A lease, a pod or a mapped job counts though it has no process."""
    by_job: dict[str | None, list[Occupant]] = {}
    for job in mapped_jobs(settings.job_folder, device) if settings.job_folder else []:
        by_job[job] = []
    slurm_jobs = [one.processes[0].slurm_job if one.processes else None for one in occupants]
    for slurm_job, occupant in zip(slurm_jobs, occupants, strict=True):
        by_job.setdefault(slurm_job, []).append(occupant)
    if None in by_job and len(by_job) == 2 and not any(slurm_jobs):
        unplaced = by_job.pop(None)  # their cgroups are hidden, and there is only one job
        by_job = dict.fromkeys(by_job, unplaced)
    pods = pods_on(device, allocations, settings) or [{}]
    return [_holder(own, job, pod) for job, own in (by_job or {None: []}).items() for pod in pods]


def _holder(occupants: Sequence[Occupant], job: str | None, pod: dict[str, str]) -> HolderSeries:
    processes = tuple(process for occupant in occupants for process in occupant.processes)
    present = [one for one in occupants if one.holder is None or one.holder.has_room]
    users = {(one.holder or one.processes[0]).user or UNKNOWN_USER for one in present}
    leases = sorted(one.holder.job for one in present if one.holder and one.holder.job)
    labels = {
        "user": ",".join(sorted(users)),
        "lease": ONLY_PARKED if occupants and not present else ",".join(leases),
        "hpc_job": job,
        "container": ",".join(sorted({one.container for one in processes if one.container})),
    }
    return HolderSeries(
        {name: plain(value) for name, value in labels.items() if value} | pod, processes
    )


def pods_on(
    device: Device, allocations: Iterable["Allocation"], settings: Settings
) -> list[dict[str, str]]:
    """The labels of each pod that shares the device, or without `each_replica` of the last."""
    names = _OLD_POD_LABELS if settings.old_labels else _POD_LABELS
    ids, pods = _plugin_ids(device), {}
    for held in allocations:
        if not (held.resource.startswith(_RESOURCES) or held.resource in settings.resource_names):
            continue
        match = _REPLICA.fullmatch(held.device_id)
        if match and match[1] in ids:
            labels = dict(zip(names, map(plain, held[:3]), strict=True))
            if settings.each_replica and match[2]:
                labels["vgpu"] = match[2]
            pods[tuple(labels.values())] = labels
    return list(pods.values()) if settings.each_replica else list(pods.values())[-1:]


def _plugin_ids(device: Device) -> set[str | None]:
    """What NVIDIA's device plugin (by UUID or index) and GKE's may call the device."""
    gpu, instance = device.gpu, device.instance
    if instance is None:
        return {gpu.uuid, str(gpu.index), f"nvidia{gpu.minor}"}
    ids: set[str | None] = {f"nvidia{gpu.minor}/gi{instance.gi}"}
    for compute in instance.computes:
        before_470 = f"MIG-{gpu.uuid}/{instance.gi}/{compute.ci}"
        ids |= {compute.uuid, before_470, f"{gpu.index}:{compute.index}"}
    return ids


def mapped_jobs(folder: Path, device: Device) -> list[str]:
    """The jobs that a prolog has listed, one a line, in the file `GPU` or `GPU.INSTANCE`."""
    name = f"{device.gpu.index}.{device.instance.gi}" if device.instance else str(device.gpu.index)
    path = folder / name
    try:
        if path.is_symlink() or not path.is_file():  # or root would publish any file's words
            return []
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            return file.read(_MOST_JOB_BYTES).split()
    except OSError:
        return []
