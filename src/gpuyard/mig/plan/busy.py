"""What makes a device busy: its processes, and the holders of its lease."""

import time
from collections.abc import Callable, Collection, Iterable, Sequence

from msgspec.structs import asdict, replace

from gpuyard.driver.node import Node
from gpuyard.host.leases import read_leases
from gpuyard.model.gpu import Device, Gpu, Instance, Process
from gpuyard.model.lease import Leases
from gpuyard.model.units import format_duration

_COMMAND_WIDTH = 60


class Leaseholder(Process, frozen=True, kw_only=True):
    """A job that has leased a device and may not have opened it yet. Pid 0 is unknown."""


class ParkedProcess(Process, frozen=True, kw_only=True):
    """One of a parked job."""


def read_gpus(node: Node, ignore_leases: bool = False) -> tuple[Gpu, ...]:
    """The node's GPUs, with the holders of each device's lease among its processes."""
    gpus = node.gpus()
    return gpus if ignore_leases else with_leases(gpus, read_leases(node.host))


def with_leases(gpus: Sequence[Gpu], leases: Leases) -> tuple[Gpu, ...]:
    """`read_gpus`, from values."""

    def holders(device: Device) -> list[Process]:
        running = {process.pid for process in device.processes or ()}
        return [
            Leaseholder(pid=holder.pid or 0, user=holder.user, command=holder.command)
            for holder in leases.holders(device)
            if holder.pid not in running
        ]

    parked = {pid for holder in leases.all_holders if not holder.has_room for pid in holder.pids}
    return with_claims(gpus, holders, parked)


def with_claims(
    gpus: Sequence[Gpu], claims: Callable[[Device], list[Process]], parked: Collection[int] = ()
) -> tuple[Gpu, ...]:
    """The GPUs, with those who have a claim on each device among its processes."""

    def users(device: Device) -> tuple[Process, ...] | None:
        seen = [
            ParkedProcess(**asdict(p)) if p.pid in parked else p for p in device.processes or ()
        ]
        return (*seen, *claims(device)) or device.processes

    def claimed(gpu: Gpu, one: Instance) -> Instance:
        computes = (replace(c, processes=users(Device(gpu, one, c))) for c in one.computes)
        return replace(one, computes=tuple(computes))

    return tuple(
        replace(gpu, instances=tuple(claimed(gpu, one) for one in gpu.instances))
        if gpu.mig_enabled
        else replace(gpu, processes=users(Device(gpu)))
        for gpu in gpus
    )


def is_busy(instance: Instance) -> bool:
    """Whether a job runs on it, has leased it, or could be there unseen."""
    return any(compute.may_be_in_use for compute in instance.computes)


def describe_busy(devices: Iterable[Device]) -> list[str]:
    """For each device a line, and beneath it who uses it."""
    lines = []
    for device in devices:
        lines.append(f"{device.label} ({device.name}) is in use by")
        users = [describe_process(process) for process in device.processes or ()]
        cause = device.gpu.unknown.get("processes", "the driver does not list them")
        lines += [f"  {user}" for user in users or [f"processes that cannot be seen: {cause}"]]
    return lines


def describe_process(process: Process) -> str:
    """`pid 4121  ana  python train.py  (running 3 h)`."""
    notes = (
        "holds its lease" if isinstance(process, Leaseholder) else None,
        "parked, but its CUDA context stays" if isinstance(process, ParkedProcess) else None,
        process.unit,
        process.container and f"container {process.container}",
        process.slurm_job and f"Slurm job {process.slurm_job}",
        process.started and f"running {format_duration(max(0, time.time() - process.started))}",
    )
    remark = ", ".join(note for note in notes if note)
    command = " ".join((process.command or "").split())[:_COMMAND_WIDTH]
    parts = (process.pid and f"pid {process.pid}", process.user, command, remark and f"({remark})")
    return "  ".join(part for part in parts if part)


def only_leased(devices: Sequence[Device]) -> bool:
    """Whether nothing but leases makes these devices busy."""
    return all(
        device.processes and all(isinstance(one, Leaseholder) for one in device.processes)
        for device in devices
    )
