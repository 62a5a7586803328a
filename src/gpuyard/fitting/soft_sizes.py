"""What a replica takes of a GPU on a soft slice, and what a GPU has left."""

import math
from collections.abc import Sequence

from msgspec.structs import replace

from gpuyard.fitting.crowding import crowding_of
from gpuyard.fitting.soft_packing import Bin, Size
from gpuyard.fitting.workload import Workload
from gpuyard.model.caps import Caps
from gpuyard.model.crowd import Crowd, crowd_left
from gpuyard.model.errors import BadInput
from gpuyard.model.gpu import Device, Gpu
from gpuyard.model.lease import Holder
from gpuyard.model.units import MIB
from gpuyard.run.company import Company
from gpuyard.run.request import Soft

_BANDWIDTH = 700  # thousandths of the peak that neighbours may draw together
_CLIENTS = 48  # of one MPS server


class Sizer:
    """What each workload takes of a GPU: SMs, MiB, bandwidth, MPS clients, and crowd."""

    def __init__(self, workloads: Sequence[Workload], headroom: float) -> None:
        company = sum(workload.replicas for workload in workloads)
        self._headroom = headroom
        self._bandwidth = {workload.name: _bandwidth(workload) for workload in workloads}
        self._crowding = {workload.name: crowding_of(workload, company) for workload in workloads}

    def max_neighbour_load(self, workload: Workload) -> int:
        """The largest crowd that its allowed slowdown leaves room for, its own part included."""
        return self._crowding[workload.name].max_neighbour_load

    def crowd(self, name: str) -> Crowd:
        """What the lease of a replica of this workload says, so that later jobs heed it."""
        _, adds, limit = self._crowding[name]
        return Crowd(adds, limit, self._bandwidth[name])

    def _crowd_of(self, holder: Holder) -> Crowd:
        """A job that has only been given a replica's name is taken for such a replica."""
        if holder.crowd is None and holder.project is None and holder.workload in self._crowding:
            return self.crowd(holder.workload)
        return holder.crowd or Crowd()

    def request(self, workload: Workload) -> Soft:
        """A replica's soft slice. A recording's memory has its headroom already."""
        memory_bytes = workload.memory_bytes and round(workload.memory_bytes * (1 + self._headroom))
        sms = self._crowding[workload.name].sms
        return Soft(
            memory_bytes=memory_bytes,
            profile=workload.profile,
            demand=replace(workload.demand, sms=sms)
            if workload.demand and sms
            else workload.demand,
            sms=workload.sms,
        )

    def bin(self, gpu: Gpu, kind: int, company: Company | None) -> Bin:
        """A GPU, less what is on it. Nothing is known of a stray, so it counts as always busy."""
        company = company or Company(Device(replace(gpu, processes=())), (), (), 0)
        holders = company.holders
        jobs = [*map(self._crowd_of, holders), *(Crowd() for _ in company.strays)]
        room = (
            (gpu.sm_count or 0) - sum(holder.sms or 0 for holder in company.present),
            company.room_bytes(soft=True) // MIB,
            _BANDWIDTH - sum(job.bandwidth for job in jobs),
            _CLIENTS - len(jobs),
            crowd_left(jobs),
        )
        return Bin(kind, room, bool(holders), sum(job.adds for job in jobs))

    def size_on(self, workload: Workload, gpu: Gpu) -> tuple[Caps | None, Size] | None:
        """Its caps and size; no caps where it takes the whole GPU; None where that is too small."""
        room = self.bin(gpu, 0, None).room
        try:
            caps = self.request(workload).caps_on(Device(gpu))
        except BadInput:  # the model has no such profile
            return None
        if caps.memory_bytes > (gpu.memory_bytes or 0) or (caps.sms or 0) > room[0]:
            return None
        memory_mib = math.ceil(caps.memory_bytes / MIB)
        if workload.gpus or width_of(workload) > 1 or caps.sms == room[0] or memory_mib > room[1]:
            return None, (room[0], min(memory_mib, room[1]), *room[2:-1], 0)
        shared = (self._bandwidth[workload.name], 1, self._crowding[workload.name].adds)
        return Caps(memory_mib * MIB, caps.sms), (caps.sms or 0, memory_mib, *shared)


def width_of(workload: Workload) -> int:
    """How many GPUs one replica spans."""
    return workload.gpus or (workload.demand.gpus if workload.demand else 1)


def _bandwidth(workload: Workload) -> int:
    return min(_BANDWIDTH, math.ceil(1000 * workload.demand.bandwidth)) if workload.demand else 0
