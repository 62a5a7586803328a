"""What `fit` says beside its answer, above all where MIG is the wrong tool."""

import math
from collections.abc import Iterator, Mapping, Sequence

from gpuyard.fitting.needs import Assignment, Need, memory_of
from gpuyard.fitting.workload import Workload

_MOSTLY_IDLE = 0.3  # the share of its time in which such a job has work on the GPU
_NAMED = 5

SHARING = (
    "sharing unpartitioned ones (`gpuyard run --share --mem SIZE`). Nothing then isolates them."
)


def fit_notes(
    jobs: Mapping[Need, list[tuple[Workload, int]]],
    assignments: Sequence[Assignment],
    headroom: float,
) -> tuple[str, ...]:
    """Sentences for the user."""
    return (*_wrong_tool(jobs), *_sharing(assignments, headroom), *_unmeasured(assignments))


def fit_by_sharing(workloads: Sequence[Workload], sizes: Sequence[int], headroom: float) -> bool:
    """Whether every replica's memory would fit on unpartitioned GPUs of these sizes in bytes."""
    needs = [(memory_of(one) or 0) * (1 + headroom) for one in workloads]
    if not (sizes and all(needs)) or any(one.gpus or one.profile for one in workloads):
        return False
    each = [min(sizes) // need for need in needs]
    shares = (one.replicas / most for one, most in zip(workloads, each, strict=True))
    return all(each) and sum(shares) <= len(sizes)


def _wrong_tool(jobs: Mapping[Need, list[tuple[Workload, int]]]) -> Iterator[str]:
    for need, some in jobs.items():
        if some and not any(slot.profile for slot in need.slots):
            names = listed(list(dict.fromkeys(workload.name for workload, _ in some)))
            size = f"{need.width} whole GPUs" if need.width > 1 else "a whole GPU"
            if any(slot.model.profiles for slot in need.slots):
                yield f"MIG is the wrong tool for {names}: each replica needs {size}, with MIG off."
            else:
                yield f"no GPU that serves {names} can use MIG, so each replica takes {size}."


def _sharing(assignments: Sequence[Assignment], headroom: float) -> Iterator[str]:
    """Small jobs leave most of their slots empty. Those known to be hard at work are left out."""
    small = [
        (one, memory * (1 + headroom))
        for one in assignments
        if (memory := memory_of(one.workload)) and not (one.workload.gpus or one.workload.profile)
        if (
            one.workload.demand.busy < _MOSTLY_IDLE
            if one.workload.demand
            else 2 * memory < one.slot.memory_bytes
        )
    ]
    sliced = sum(
        1 / (one.slot.profile.max_instances if one.slot.profile else 1) for one, _ in small
    )
    by_memory = sum(1 / max(1, one.slot.model.memory_bytes // memory) for one, memory in small)
    by_time = sum(one.workload.demand.busy for one, _ in small if one.workload.demand)
    now, shared = (math.ceil(gpus - 1e-9) for gpus in (sliced, max(by_memory, by_time)))
    if shared < now:
        names = listed(list(dict.fromkeys(one.workload.name for one, _ in small)))
        known = all(one.workload.demand for one, _ in small)
        yield (
            f"{names}: small, and {'' if known else 'if '}mostly idle, they would fit on {shared} "
            f"instead of {now} GPUs by {SHARING}"
        )


def _unmeasured(assignments: Sequence[Assignment]) -> Iterator[str]:
    moved = {
        (one.workload.name, one.workload.demand.gpu_name, one.slot.model.name): None
        for one in assignments
        if one.workload.demand and one.workload.demand.gpu_name != one.slot.model.name
    }
    for name, recorded, model in moved:
        yield (
            f"{name} was recorded on {recorded or 'another GPU'}. On {model} it gets as many "
            "compute slices, and its slowdown is not predicted."
        )


def listed(names: Sequence[str]) -> str:
    """The first few names, and how many more there are."""
    more = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
    return ", ".join(names[:_NAMED]) + more
