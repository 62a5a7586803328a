"""More models than fit: replicas with `park-after` take turns in one room on a GPU.

Such a pool needs the SMs of its widest member, the memory of its largest, and a CUDA context for
each of the others. The host must have room for all of them. Its members count in full towards
bandwidth and crowding, since nothing says which of them are awake together.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from gpuyard.fitting.assign import Fit
from gpuyard.fitting.needs import Assignment, Slot, model_of
from gpuyard.fitting.notes import listed
from gpuyard.fitting.soft import fit_soft, size_notes
from gpuyard.fitting.soft_sizes import Sizer
from gpuyard.fitting.workload import Workload
from gpuyard.model.caps import Caps
from gpuyard.model.errors import BadInput, GpuyardError
from gpuyard.model.gpu import Device, Gpu
from gpuyard.model.lease import Holder
from gpuyard.model.units import format_size
from gpuyard.run.company import Company

_NEW = "new"  # as the project of what the plan adds


@dataclass(frozen=True)
class Pooling:
    """`spare_bytes` are what the host can give, and None if that is unknown."""

    project: str
    spare_bytes: int | None


@dataclass
class _Room:
    """A GPU with all that is planned on it so far. Those in its `pool` take turns."""

    company: Company
    pool: list[Holder] = field(default_factory=list)

    @property
    def host_bytes(self) -> int:
        """What the host has yet to give, if they cannot all be awake."""
        if not self.overflows:
            return 0
        return sum(max(0, (one.memory_bytes or 0) - one.host_bytes) for one in self.pool)

    @property
    def overflows(self) -> bool:
        return not self._holds(self.company.all_awake())

    @property
    def serves(self) -> bool:
        return self._holds(self.company.squeezed(self.pool))

    def joined_by(self, job: Holder) -> "_Room":
        company = self.company._replace(holders=[*self.company.holders, job])
        return _Room(company, [*self.pool, job] if job.parks else self.pool)

    def _holds(self, company: Company) -> bool:
        return company.refusal(Caps(0), soft=True) is None


def fit_in_turns(
    workloads: Sequence[Workload],
    gpus: Sequence[Gpu],
    neighbours: Mapping[int, Company],
    headroom: float,
    keep_whole: int,
    running: Sequence[Assignment],
    pooling: Pooling,
    exact: bool = True,
) -> Fit:
    """As `fit_soft`. Replicas take turns only where that saves a GPU, or nothing else fits."""
    pools = {index: one.pool_of(pooling.project) for index, one in neighbours.items()}
    awake = {index: one.all_awake() for index, one in neighbours.items()}
    if not (any(workload.parks for workload in workloads) or any(pools.values())):
        return fit_soft(workloads, gpus, awake, headroom, keep_whole, running, exact)
    try:
        plain = fit_soft(workloads, gpus, awake, headroom, keep_whole, running, exact)
    except BadInput:
        raise
    except GpuyardError:
        plain = None
    sizer = Sizer(workloads, headroom)
    shared = {w for w in workloads if w.parks and any(_caps(sizer, w, gpu) for gpu in gpus)}
    squeezed = {index: one.squeezed(_pool_in(one, pools[index])) for index, one in awake.items()}
    others = [
        replace(w, postponed=frozenset(range(w.replicas))) if w in shared else w for w in workloads
    ]
    try:
        base = fit_soft(others, gpus, squeezed, headroom, keep_whole, running, exact)
        rooms = _rooms(base, gpus, awake, pools)
        plan = _with_pools(base, rooms, shared, sizer, keep_whole, pooling.spare_bytes)
    except GpuyardError:
        if plain is None:
            raise
        plan = plain
    plan = plain if plain and plain.gpus_used <= plan.gpus_used else plan
    parking = {one.gpu for one in plan.assignments if one.caps and one.workload.parks}
    rooms = _rooms(plan, gpus, awake, pools)
    return replace(plan, in_turns=tuple(i for i in rooms if i in parking and rooms[i].overflows))


def _caps(sizer: Sizer, workload: Workload, gpu: Gpu) -> Caps | None:
    size = sizer.size_on(workload, gpu)
    return size[0] if size else None


def _pool_in(company: Company, pool: Sequence[Holder]) -> list[Holder]:
    jobs = {one.job for one in pool}
    return [one for one in company.holders if one.job in jobs]


def _holder(one: Assignment, uid: int, parks: bool) -> Holder:
    caps = one.caps or Caps(0)
    return Holder(
        job=one.name,
        uid=uid,
        workload=one.workload.name,
        project=_NEW,
        memory_bytes=caps.memory_bytes or None,
        sms=caps.sms,
        soft=bool(one.caps),
        crowd=one.crowd,
        parks=parks,
    )


def _rooms(
    base: Fit,
    gpus: Sequence[Gpu],
    awake: Mapping[int, Company],
    pools: Mapping[int, Sequence[Holder]],
) -> dict[int, _Room]:
    """The GPUs that soft slices can join, without those that gpuyard did not fill."""
    rooms = {}
    for gpu in gpus:
        company = awake.get(gpu.index) or Company(Device(gpu), (), (), 0)
        is_open = gpu.index not in base.busy or (gpu.index in awake and not company.strays)
        if is_open and gpu.index in base.layouts and not gpu.mig_enabled:
            rooms[gpu.index] = _Room(company, _pool_in(company, pools.get(gpu.index, ())))
    for one in base.assignments:
        if one.gpu in rooms and not one.running:
            room = rooms[one.gpu]
            rooms[one.gpu] = room.joined_by(_holder(one, room.company.uid, parks=False))
    return rooms


def _with_pools(
    base: Fit,
    rooms: dict[int, _Room],
    shared: set[Workload],
    sizer: Sizer,
    keep_whole: int,
    spare_bytes: int | None,
) -> Fit:
    """The largest first. Replicas of one workload get the same requests, so they are kept apart."""
    started = {(one.workload.name, one.replica) for one in base.assignments}
    order = sorted(shared, key=lambda one: (-sizer.request(one).least_bytes, one.name))
    free, placed = list(base.free), list[Assignment]()
    for workload, replica in ((w, n) for w in order for n in w.numbers):
        if (workload.name, replica) in started:
            continue
        taken = sum(room.host_bytes for room in rooms.values())
        options, lacking = [], []
        for index, room in rooms.items():
            gpu = room.company.device.gpu
            caps = _caps(sizer, workload, gpu)
            if not caps or (index in free and len(free) <= keep_whole):
                continue
            one = Assignment(workload, replica, index, Slot(model_of(gpu), None), caps, str(index))
            one = replace(one, crowd=sizer.crowd(workload.name))
            then = room.joined_by(_holder(one, room.company.uid, parks=True))
            if not then.serves or min(sizer.bin(gpu, 0, then.company).room[2:]) < 0:
                continue
            more = then.host_bytes - room.host_bytes
            if more and taken + more > (spare_bytes or 0):
                lacking.append(taken + more)
                continue
            beside_twin = then.overflows and any(h.workload == workload.name for h in room.pool)
            options.append(((beside_twin, index in free, then.host_bytes, index), one, then))
        if not options:
            raise _no_room(f"{workload.name}/{replica}", lacking, spare_bytes)
        _, one, then = min(options, key=lambda option: option[0])
        rooms[one.gpu] = then
        free, placed = [index for index in free if index != one.gpu], [*placed, one]
    assignments = sorted([*base.assignments, *placed], key=lambda one: one.gpu)
    stale = set(size_notes(base.assignments))
    notes = [*(note for note in base.notes if note not in stale), *size_notes(assignments)]
    return replace(
        base,
        assignments=tuple(assignments),
        free=tuple(free),
        optimal=base.optimal and len(free) + 1 >= len(base.free) + bool(base.gpus_used),
        notes=tuple(notes),
    )


def _no_room(name: str, lacking: Sequence[int], spare_bytes: int | None) -> GpuyardError:
    if not lacking:
        return GpuyardError(
            f"these workloads do not fit, even by taking turns: no GPU has room to wake {name}.\n"
            "Lower their replicas or memory, or give park-after to more of them."
        )
    spare = "an unknown amount" if spare_bytes is None else format_size(spare_bytes)
    return GpuyardError(
        f"these workloads do not fit: to take turns they need at least {format_size(min(lacking))} "
        f"of the host's memory, and it can spare {spare}.\nLower their replicas or memory."
    )


def turn_notes(plan: Fit) -> Iterator[str]:
    """Which take turns, and what that costs."""
    for gpu in plan.in_turns:
        pool = [one for one in plan.assignments if one.gpu == gpu and one.workload.parks]
        names = listed(list(dict.fromkeys(one.workload.name for one in pool)))
        size = format_size(sum(one.memory_bytes for one in pool))
        yield (
            f"{names}: they take turns on GPU {gpu}, and need up to {size} of the host's memory. "
            "A request for a parked one waits while it wakes."
        )
