"""Who may go next: quotas, and jobs that are started from inside another."""

import math
import os
from collections.abc import Collection, Sequence

from msgspec.structs import replace

from gpuyard.host.process_tree import jobs_in
from gpuyard.model.caps import Caps
from gpuyard.model.errors import BadInput, GpuyardError
from gpuyard.model.gpu import Device, Gpu, usable_devices
from gpuyard.model.lease import Holder, Leases, gpu_share

_ROUNDING = 1e-6


class Busy(GpuyardError):
    """Devices that serve exist, but are not free."""


class OverQuota(Busy):
    """The user holds too much to take more."""


def reach(device: Device, parts: Sequence[Caps | None]) -> float:
    """How much of a GPU one user's jobs can take of `device`. None is a job that has all of it.

    A job with no cap on its SMs can keep all of them busy, however little memory it has.
    """
    if not parts:
        return 0
    capped = [caps for caps in parts if caps and caps.sms]
    if len(capped) < len(parts):
        return gpu_share(device)
    memory_bytes = sum(caps.memory_bytes for caps in capped)
    return gpu_share(device, memory_bytes, sum(caps.sms or 0 for caps in capped))


def added_gpus(leases: Leases, uid: int, device: Device, caps: Caps | None) -> float:
    """How much a job on `device` would add to what this user holds."""
    own = _parts_of(leases, uid, device) if caps else []  # a whole device comes only once free
    return reach(device, [*own, caps]) - reach(device, own)


def held_gpus(leases: Leases, gpus: Sequence[Gpu], uid: int) -> float:
    """How many GPUs a user's leases add up to.

    A lease on a GPU that we cannot see, as from inside a cgroup, counts as a whole one.
    """
    devices = usable_devices(gpus)
    seen = leases.jobs(devices)
    unseen = [holder for holder in leases.all_holders if holder.uid == uid and holder not in seen]
    return sum(reach(device, _parts_of(leases, uid, device)) for device in devices) + len(unseen)


def _parts_of(leases: Leases, uid: int, device: Device) -> list[Caps | None]:
    own = (holder for holder in leases.holders(device) if holder.uid == uid)
    return [Caps(one.memory_bytes, one.sms) if one.memory_bytes else None for one in own]


def quota_left(leases: Leases, gpus: Sequence[Gpu], uid: int, quota: float | None) -> float:
    """How many more GPUs a user may take."""
    return math.inf if quota is None else quota - held_gpus(leases, gpus, uid) + _ROUNDING


def check_quota(
    leases: Leases,
    gpus: Sequence[Gpu],
    uid: int,
    quota: float | None,
    wanted: Sequence[tuple[Device, Caps | None]],
    ticket: int | None,
) -> None:
    """Refuse a user who would pass the quota with `wanted`, or whose earlier job waits on it."""
    if quota is None:
        return
    uncapped = any(caps and not caps.sms for _, caps in wanted)
    why = "\nWithout --soft and --sms, a job can take every SM of its GPU." if uncapped else ""
    if (alone := sum(reach(device, [caps]) for device, caps in wanted)) > quota + _ROUNDING:
        raise BadInput(
            f"the job counts as {alone:.3g} GPUs, and the policy's quota for you is {quota:g}. "
            f"Ask for less, or ask the admin.{why}"
        )
    more = sum(added_gpus(leases, uid, device, caps) for device, caps in wanted)
    held = held_gpus(leases, gpus, uid)
    if held + more > quota + _ROUNDING:
        raise OverQuota(
            f"you hold {held:.3g} of your quota of {quota:g} GPUs, and the job needs {more:.3g} "
            f"more. `gpuyard queue` lists your jobs.{why}"
        )
    for waiter in leases.ahead(ticket):
        if waiter.over_quota and waiter.uid == uid:
            raise OverQuota(f"your earlier job (pid {waiter.pid}) is first in line for your quota.")


def own_parents(leases: Leases) -> set[Holder]:
    """The holders whose jobs this process is part of."""
    jobs = jobs_in(os.environ)
    return {holder for holder in leases.all_holders if holder.job in jobs}


def past_parents(leases: Leases, parents: Collection[Holder], gpus: Sequence[Gpu]) -> Leases:
    """Without the waiters who wait on `parents`: they cannot go before a part of those jobs."""
    theirs = [d for d in usable_devices(gpus) if any(h in parents for h in leases.holders(d))]
    users = {holder.uid for holder in parents}
    queue = (
        waiter
        for waiter in leases.queue
        if not any(map(waiter.waits_for, theirs))
        and not (waiter.over_quota and waiter.uid in users)
    )
    return replace(leases, queue=tuple(queue))


def only_parents(leases: Leases, parents: Collection[Holder]) -> Leases:
    """The leases once every other job has ended."""
    return Leases(
        {key: tuple(h for h in held if h in parents) for key, held in leases.held.items()}
    )


def without_processes(gpus: Sequence[Gpu]) -> list[Gpu]:
    """The GPUs with nothing running on them."""
    return [
        replace(
            gpu,
            processes=(),
            instances=tuple(
                replace(one, computes=tuple(replace(c, processes=()) for c in one.computes))
                for one in gpu.instances
            ),
        )
        for gpu in gpus
    ]
