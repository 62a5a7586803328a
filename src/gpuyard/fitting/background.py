"""Background jobs in a plan: they get no place, and are in no replica's way."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from gpuyard.fitting.assign import Fit
from gpuyard.fitting.workloads import Workload
from gpuyard.model.gpu import Gpu, Process
from gpuyard.model.lease import Leases
from gpuyard.model.units import format_size

_Processes = tuple[Process, ...] | None


def without_background(gpus: Sequence[Gpu], leases: Leases) -> tuple[list[Gpu], Leases]:
    """The node as if those that can give way had gone."""
    gone = [one for one in leases.all_holders if one.background and not one.stays]
    pids = {pid for holder in gone for pid in holder.pids}

    def left(processes: _Processes) -> _Processes:
        return processes and tuple(one for one in processes if one.pid not in pids)

    def vacated(gpu: Gpu) -> Gpu:
        instances = (
            replace(
                one, computes=tuple(replace(c, processes=left(c.processes)) for c in one.computes)
            )
            for one in gpu.instances
        )
        return replace(gpu, processes=left(gpu.processes), instances=tuple(instances))

    held = {key: tuple(one for one in all if one not in gone) for key, all in leases.held.items()}
    return list(map(vacated, gpus)), replace(leases, held=held)


def background_notes(
    workloads: Sequence[Workload], plan: Fit, gpus: Sequence[Gpu]
) -> Iterator[str]:
    """On those that would find nothing to borrow."""
    sizes = {gpu.index: gpu.memory_bytes or 0 for gpu in gpus}
    spare = [sizes.get(index, max(sizes.values())) for index in plan.free]
    lenders = [one for one in plan.assignments if one.workload.lends and not one.caps]
    spare += [one.memory_bytes - one.workload.least_bytes for one in lenders]
    for index in {one.gpu for one in plan.assignments if one.caps}:
        slices = [one for one in plan.assignments if one.gpu == index]
        if all(one.workload.lends for one in slices):
            spare.append(
                sizes.get(index, max(sizes.values())) - sum(s.memory_bytes for s in slices)
            )
    for workload in workloads:
        if workload.least_bytes > max(spare, default=0):
            yield (
                f"{workload.name} will find {format_size(workload.least_bytes)} to borrow only "
                "while others are parked or have ended. No device with that room is free, or has "
                "only workloads with `lend: true`."
            )
