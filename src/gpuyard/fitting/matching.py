"""Which replica takes which of a set of slots.

`fit` and each `run --workload` work this out apart, and must agree whichever replicas have started
by then. So one answer is made best: the smallest slots in all, and those to the earliest workloads.
What is left of the best answer is then the best answer for what is left.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterable, Mapping, Sequence

from gpuyard.fitting.needs import Assignment, Model, Need, Slot, need_of, slot_of
from gpuyard.fitting.packing import exact_solver
from gpuyard.fitting.workload import Workload
from gpuyard.model.gpu import Device

Jobs = dict[Need, list[tuple[Workload, int]]]
Place = tuple[Slot, int, str | None]  # with its GPU's index, and its device's label if it exists


def jobs_of(
    workloads: Sequence[Workload],
    models: Sequence[Model],
    headroom: float,
    running: Collection[Assignment],
) -> Jobs:
    """The replicas that do not run yet, by their need, in the order of the file."""
    started = {(one.workload.name, one.replica) for one in running}
    jobs: Jobs = defaultdict(list)
    for workload in workloads:
        missing = (n for n in workload.numbers if (workload.name, n) not in started)
        jobs[need_of(workload, models, headroom)] += [(workload, n) for n in missing]
    return jobs


def places_of(devices: Iterable[Device]) -> list[Place]:
    """A slice that is divided further shares its memory, and is no place for a workload."""
    return [
        (slot_of(device), device.gpu.index, device.label)
        for device in devices
        if not device.instance or device.name == device.instance.profile.name
    ]


def match(jobs: Jobs, places: Sequence[Place]) -> list[Assignment] | None:
    """Every job on one of `places`; None if they do not all find one."""
    free: dict[Slot, deque[Place]] = defaultdict(deque)
    for place in places:
        free[place[0]].append(place)
    taken = _counts(jobs, Counter(slot for slot, _, _ in places))
    if taken is None:
        return None
    assignments = []
    for need, some in jobs.items():
        ordered = sorted(need.slots, key=lambda slot: slot.order)
        slots = (slot for slot in ordered for _ in range(taken.get((need, slot), 0)))
        for (workload, replica), slot in zip(some, slots, strict=True):
            for _ in range(need.width):
                _, gpu, device = free[slot].popleft()
                assignments.append(Assignment(workload, replica, gpu, slot, device=device))
    return assignments


def _counts(jobs: Jobs, supply: Mapping[Slot, int]) -> dict[tuple[Need, Slot], int] | None:
    solver = exact_solver()
    kinds = sorted(supply, key=lambda slot: slot.order)
    above_ties = sum(map(len, jobs.values())) * len(jobs) * len(kinds) + 1
    takes, costs = {}, []
    for rank, (need, some) in enumerate(jobs.items()):
        slots = [slot for slot in need.slots if slot in supply]
        if some and not slots:
            return None
        for slot in slots:
            takes[need, slot] = solver.addIntegral(ub=len(some))
            tie = kinds.index(slot) * (len(jobs) - rank)
            costs.append((slot.size * above_ties + tie) * takes[need, slot])
        if slots:
            solver.addConstr(solver.qsum(takes[need, slot] for slot in slots) == len(some))
    if not takes:
        return {}
    for kind in dict.fromkeys(slot for _, slot in takes):
        demand = (need.width * taken for (need, slot), taken in takes.items() if slot == kind)
        solver.addConstr(solver.qsum(demand) <= supply[kind])
    solver.minimize(solver.qsum(costs))
    if not solver.getSolution().value_valid:
        return None
    values = solver.getSolution().col_value
    return {key: round(values[taken.index]) for key, taken in takes.items()}
