"""Who may go next: quotas, and jobs that are started from inside another."""

import math
import os
from collections.abc import Collection, Sequence

from msgspec.structs import replace

from gpuyard.host.process_tree import jobs_in
from gpuyard.model.errors import BadInput, GpuyardError
from gpuyard.model.gpu import Gpu, usable_devices
from gpuyard.model.lease import Holder, Leases, gpu_share

_ROUNDING = 1e-6


class Busy(GpuyardError):
    """Devices that serve exist, but are not free."""


class OverQuota(Busy):
    """The user holds too much to take more."""


def held_gpus(leases: Leases, gpus: Sequence[Gpu], uid: int) -> float:
    """How many GPUs a user's leases add up to.

    A lease on a GPU that we cannot see, as from inside a cgroup, counts as a whole one.
    """
    seen = leases.jobs(usable_devices(gpus))
    total = sum(
        gpu_share(device, holder.memory_bytes, holder.sms)
        for holder, devices in seen.items()
        for device in devices
        if holder.uid == uid
    )
    unseen = [holder for holder in leases.all_holders if holder.uid == uid and holder not in seen]
    return total + len(unseen)


def quota_left(leases: Leases, gpus: Sequence[Gpu], uid: int, quota: float | None) -> float:
    """How many more GPUs a user may take."""
    return math.inf if quota is None else quota - held_gpus(leases, gpus, uid) + _ROUNDING


def check_quota(
    leases: Leases,
    gpus: Sequence[Gpu],
    uid: int,
    quota: float | None,
    more: float,
    ticket: int | None,
) -> None:
    """Refuse `more` GPUs to a user who would pass the quota, or whose earlier job waits on it."""
    if quota is None:
        return
    if more > quota + _ROUNDING:
        raise BadInput(
            f"the job counts as {more:.3g} GPUs, and the policy's quota for you is {quota:g}. "
            "Ask for less, or ask the admin."
        )
    held = held_gpus(leases, gpus, uid)
    if held + more > quota + _ROUNDING:
        raise OverQuota(
            f"you hold {held:.3g} of your quota of {quota:g} GPUs, and the job needs {more:.3g} "
            "more. `gpuyard queue` lists your jobs."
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
