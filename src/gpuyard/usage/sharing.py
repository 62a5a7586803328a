"""Dividing one device among its jobs: who holds how much of it, and whose its activity is."""

from collections.abc import Iterable, Mapping, Sequence
from hashlib import blake2b
from typing import NamedTuple

from gpuyard.host.occupants import Occupant
from gpuyard.model.command import job_name
from gpuyard.model.gpu import Device, Process
from gpuyard.model.lease import Holder, gpu_share
from gpuyard.usage.attribution import UNKNOWN_USER
from gpuyard.usage.history_format import JobRun, KnownFor


class Stake(NamedTuple):
    """A run on one set of counters: its `share` of a GPU or GPU instance, and its processes.

    One that is `parked` has given that share back, and one in the background has none. A lender
    may know its `busy_share` of the time.
    """

    run: JobRun
    share: float
    pids: frozenset[int] = frozenset()
    soft: bool = False
    parked: bool = False
    busy_share: float | None = None


class Credit(NamedTuple):
    """A run's part of the activity."""

    part: float
    known_for: KnownFor


def stakes_in(devices: Iterable[tuple[Device, Sequence[Occupant]]]) -> list[Stake]:
    """Each run once, over devices that share their counters. Shares held add up to at most 1.

    A lease holds what it has reserved. Runs outside any lease divide the rest evenly.
    """
    stakes: dict[str, Stake] = {}
    for device, occupants in devices:
        room = 1.0
        if device.instance and device.compute:
            room = device.compute.profile.slices / device.instance.profile.slices
        for stake in _stakes_on(device, occupants):
            known = stakes.get(stake.run.id) or stake._replace(share=0)
            stakes[stake.run.id] = known._replace(
                share=known.share + room * stake.share, pids=known.pids | stake.pids
            )
    return list(stakes.values())


def at_work(stakes: Sequence[Stake]) -> Sequence[Stake]:
    """Those whose work the activity can be: with no process in sight, any of them."""
    return [stake for stake in stakes if stake.pids] or stakes


def credits_of(
    stakes: Sequence[Stake], busy: Mapping[int, float] | None, processes: Sequence[Process]
) -> list[Credit]:
    """Each stake's part of the activity, by the driver's `busy` share of each pid, if it gave any.

    Work that can be several runs' is spread over them, and marked as known only for their user
    or for the device.
    """
    suspects = at_work(stakes)
    pools = [(1.0, suspects)]
    if busy:
        servers = {p.pid: p.user for p in processes if p.is_mps_server}
        total, pools = sum(busy.values()), []
        for pid, share in busy.items():
            owners = [stake for stake in suspects if pid in stake.pids]
            clients = [s for s in suspects if s.soft and s.run.user == servers.get(pid)]
            parts = _by_the_gate(owners or clients or suspects, share)
            pools += [(part * share / total, whose) for part, whose in parts]
    return [_credit(stake, [pool for pool in pools if stake in pool[1]]) for stake in stakes]


def _by_the_gate(suspects: Sequence[Stake], busy: float) -> list[tuple[float, Sequence[Stake]]]:
    """Background jobs work only while the others do not, so the lenders' time divides the work."""
    lenders = [stake for stake in suspects if not stake.run.background]
    borrowers = [stake for stake in suspects if stake.run.background]
    if not (lenders and borrowers) or any(lender.busy_share is None for lender in lenders):
        return [(1, suspects)]
    part = min(1, sum(lender.busy_share or 0 for lender in lenders) / busy)
    return [(part, lenders), (1 - part, borrowers)]


def _credit(stake: Stake, pools: Sequence[tuple[float, Sequence[Stake]]]) -> Credit:
    part = sum(work / len(owners) for work, owners in pools)
    others = [other for _, owners in pools for other in owners if other is not stake]
    whose = {(one.run.user, one.run.background) for one in (stake, *others)}
    if len(whose) > 1:  # a user's own figures leave out the work of their background jobs
        return Credit(part, "device")
    return Credit(part, "user" if others else "job")


def _stakes_on(device: Device, occupants: Sequence[Occupant]) -> list[Stake]:
    leased, unleased, unheld = list[Stake](), list[Stake](), list[Stake]()
    for holder, processes in occupants:
        pids = frozenset(process.pid for process in processes)
        if holder is None:
            unleased.append(Stake(_unleased_run(processes[0]), 0, pids))
        elif holder.job:  # one that has not named itself yet is only passing
            share = gpu_share(device, holder.memory_bytes, holder.sms) / gpu_share(device)
            has_left = not (holder.has_room or holder.keeps_room)
            stake = Stake(_leased_run(holder), share, pids, holder.soft, has_left)
            stake = stake._replace(busy_share=holder.busy_share)
            if holder.background and holder.has_room:
                unheld.append(stake._replace(share=0))
            elif not holder.background:  # a background job that is parked has given nothing back
                (unheld if stake.parked else leased).append(stake)
    # One slice may be capped mostly by memory and its neighbour mostly by SMs.
    taken = sum(stake.share for stake in leased)
    rest = max(0, 1 - taken)
    return [
        *(stake._replace(share=stake.share / max(1, taken)) for stake in leased),
        *(stake._replace(share=rest / len(unleased)) for stake in unleased),
        *unheld,
    ]


def _leased_run(holder: Holder) -> JobRun:
    return JobRun(
        id=holder.job or "",
        kind="lease",
        user=holder.user or UNKNOWN_USER,
        pid=holder.pid,
        command=holder.command and job_name(holder.command),
        started=holder.since if holder.since and 0 < holder.since < 1e11 else None,
        waited_s=holder.waited_s,
        workload=holder.workload,
        replica=holder.replica,
        uncapped=bool(holder.memory_bytes and not holder.sms),
        background=holder.background,
    )


def _unleased_run(process: Process) -> JobRun:
    own_id = blake2b(f"{process.pid} {process.started}".encode(), digest_size=4).hexdigest()
    return JobRun(
        id=process.slurm_job or process.container or own_id,
        kind="slurm" if process.slurm_job else "container" if process.container else "process",
        user=process.user or UNKNOWN_USER,
        pid=process.pid,
        command=process.command and job_name(process.command),
        started=process.started and round(process.started, 2),
    )
