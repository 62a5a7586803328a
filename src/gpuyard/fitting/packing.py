"""Jobs onto the fewest GPUs, as an integer program over legal layouts.

Like GPUs form a pool and like jobs a need, so its size does not grow with their numbers.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import highspy
from msgspec import Struct

from gpuyard.fitting.needs import Model, Need, Slot
from gpuyard.mig.plan import grid
from gpuyard.model.errors import GpuyardError
from gpuyard.model.layout import Slice
from gpuyard.model.profile import Profile

LIMIT_S = 30.0
_TIDY_LIMIT_S = 0.5


class Pool(Struct, frozen=True):
    """`count` GPUs of one model that have the same `busy` slices. Spare ones do not exist yet."""

    model: Model
    busy: tuple[Slice, ...]
    count: int
    spare: bool = False


class Solution(Struct, frozen=True):
    """For each pool the free slots of each GPU that it uses, and how many jobs take which slot."""

    layouts: tuple[list[Counter[Slot]], ...]
    taken: dict[tuple[Need, Slot], int]
    optimal: bool


def exact_solver() -> Any:
    """HiGHS, silent, and content with nothing short of the optimum until its time is up."""
    solver: Any = highspy.Highs()  # type: ignore[no-untyped-call,unused-ignore]
    for option, value in (("output_flag", False), ("mip_rel_gap", 0.0), ("time_limit", LIMIT_S)):
        solver.setOptionValue(option, value)
    return solver


def pack(
    pools: Sequence[Pool],
    jobs: Mapping[Need, int],
    keep_whole: int = 0,
    aim: Literal["fewest GPUs", "fewest spares", "most jobs"] = "fewest GPUs",
) -> Solution | None:
    """The best packing that leaves `keep_whole` idle GPUs unused; None if there is none."""
    if not jobs:
        return Solution(tuple([] for _ in pools), {}, optimal=True)
    solver = exact_solver()
    wanted = {slot for need in jobs for slot in need.slots}
    uses = [
        [(layout, solver.addIntegral(ub=pool.count)) for layout in full_layouts(pool, wanted)]
        for pool in pools
    ]
    takes = {
        (need, slot): solver.addIntegral(ub=jobs[need]) for need in jobs for slot in need.slots
    }

    def gpus(busy: bool, spare: bool) -> Any:
        chosen = (
            u for p, u in zip(pools, uses, strict=True) if (bool(p.busy), p.spare) == (busy, spare)
        )
        return solver.qsum(used for options in chosen for _, used in options)

    for pool, options in zip(pools, uses, strict=True):
        solver.addConstr(solver.qsum(used for _, used in options) <= pool.count)
    for need, count in jobs.items():
        placed = solver.qsum(takes[need, slot] for slot in need.slots)
        solver.addConstr(placed <= count if aim == "most jobs" else placed == count)
    for slot in dict.fromkeys(slot for _, slot in takes):
        supply = (
            layout[slot] * used for options in uses for layout, used in options if layout[slot]
        )
        demand = (need.width * taken for (need, own), taken in takes.items() if own == slot)
        solver.addConstr(solver.qsum(demand) - solver.qsum(supply) <= 0)
    idle = sum(pool.count for pool in pools if not pool.busy and not pool.spare)
    solver.addConstr(gpus(busy=False, spare=False) <= idle - keep_whole)

    objective = gpus(busy=False, spare=aim == "fewest spares")
    solver.minimize(-1 * solver.qsum(takes.values()) if aim == "most jobs" else objective)
    if solver.getModelStatus() == highspy.HighsModelStatus.kInfeasible:
        return None
    if not solver.getSolution().value_valid:
        raise GpuyardError(f"no packing was found in {LIMIT_S:g} s. Try fewer kinds of workload.")
    optimal = solver.getModelStatus() == highspy.HighsModelStatus.kOptimal
    values = solver.getSolution().col_value
    if aim == "fewest GPUs":  # then, on as few GPUs, the smallest slots
        solver.addConstr(objective <= round(solver.getObjectiveValue()))
        solver.setOptionValue("time_limit", solver.getRunTime() + _TIDY_LIMIT_S)
        solver.minimize(solver.qsum(slot.size * taken for (_, slot), taken in takes.items()))
        values = solver.getSolution().col_value if solver.getSolution().value_valid else values
    return Solution(
        tuple(
            [layout for layout, used in options for _ in range(round(values[used.index]))]
            for options in uses
        ),
        {key: number for key, taken in takes.items() if (number := round(values[taken.index]))},
        optimal,
    )


def full_layouts(pool: Pool, wanted: set[Slot]) -> list[Counter[Slot]]:
    """Every set of `wanted` slots that one GPU of the pool can add, and that no other contains."""
    held = Counter(part.profile for part in pool.busy)
    taken = grid.units_of(pool.busy)
    profiles = [profile for profile in pool.model.profiles if Slot(pool.model, profile) in wanted]

    def fits(numbers: Counter[Profile]) -> bool:
        ordered = tuple((p, numbers[p]) for p in reversed(profiles) if numbers[p])
        return not grid.broken_limit(held + numbers) and bool(grid.arrangements(ordered, taken))

    legal: list[Counter[Profile]] = [Counter()]
    for profile in profiles:
        more = (Counter({profile: number}) for number in range(1, profile.max_instances + 1))
        legal += [numbers for extra in more for some in legal if fits(numbers := some + extra)]
    layouts = [
        Counter({Slot(pool.model, profile): number for profile, number in numbers.items()})
        for numbers in legal
        if numbers and not any(fits(numbers + Counter([profile])) for profile in profiles)
    ]
    whole = Slot(pool.model, None)
    return [*layouts, Counter([whole])] if whole in wanted and not pool.busy else layouts
