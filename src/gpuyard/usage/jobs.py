"""Each job of a period: its times, its verdict, and a smaller slice that would serve it."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from decimal import ROUND_CEILING, Context
from functools import lru_cache
from typing import Any

from msgspec.structs import replace

from gpuyard.model.errors import BadInput
from gpuyard.model.profile import Profile
from gpuyard.model.reading import Reading
from gpuyard.profile import slice_fit
from gpuyard.profile.recording.records import DeviceInfo, Point
from gpuyard.profile.recording.series import RunBuilder, Series
from gpuyard.profile.verdict import IDLE_BELOW, verdict_of
from gpuyard.usage.accounts import JobUsage, figures_of
from gpuyard.usage.period import Holding, device_share

_OF_TIME = ("gpu_util", "gr_active")
_OF_THE_DEVICE = ("sm_active", "tensor_active", "dram_active")


def jobs_of(
    holdings: Iterable[Holding], max_slowdown: float, price: float | None, only: str | None = None
) -> list[JobUsage]:
    """Every job, or those whose id, name, pid or workload is `only`."""
    grouped: dict[str, list[Holding]] = defaultdict(list)
    for holding in holdings:
        if only is None or only in _ids(holding):
            grouped[holding.job_name].append(holding)
    if only is not None and not grouped:
        raise BadInput(
            f"no job {only!r} is on record in that time. `--by job` lists those that are; "
            "give an id, a name, a pid or a workload."
        )
    return [_job(name, held, max_slowdown, price) for name, held in grouped.items()]


def workloads_of(jobs: Sequence[JobUsage], hours: float) -> Iterator[dict[str, Any]]:
    """Input for `fit`: each lasting job, and the brief ones as many as ran at once on average."""
    brief: Counter[str] = Counter()
    for job in jobs:
        if job.recommended and job.hours >= hours / 2:
            yield {"name": job.name, "profile": job.recommended, "replicas": 1}
        elif job.recommended:
            brief[job.recommended] += round(job.hours * 3600)
    for profile, seconds in sorted(brief.items()):
        replicas = max(1, math.ceil(seconds / 3600 / hours))
        yield {"name": f"brief-jobs-{profile}", "profile": profile, "replicas": replicas}


def _ids(holding: Holding) -> list[str | None]:
    ids = [holding.job_name, holding.job]
    if run := holding.run:
        ids += [run.id, str(run.pid), run.workload, run.name.rpartition("@")[0] or None]
    return ids


def _job(name: str, held: Sequence[Holding], max_slowdown: float, price: float | None) -> JobUsage:
    """As in `profile`, one on several devices is not right-sized. Nor is one that shares."""
    devices: dict[tuple[str, str, str | None], list[Holding]] = defaultdict(list)
    awake = [holding for holding in held if not holding.parked] or held
    for holding in awake:
        devices[holding.node, holding.info.device, holding.info.name].append(holding)
    main = max(devices.values(), key=lambda days: sum(day.measured_hours for day in days))
    hours, run = sum(holding.hours for holding in main), main[0].run
    alone = len(devices) == 1 and all(h.part == 1 and h.known_for == "job" for h in awake)
    smaller = _smaller_slice(main, max_slowdown) if alone else None
    freed = hours * (device_share(main[0].info) - 1 / smaller.max_instances) if smaller else 0
    waited = None if run is None or run.waited_s is None else run.waited_s / 3600
    first = min(holding.first for holding in awake)
    return JobUsage(
        **figures_of(name, ((holding, 1) for holding in held), "job", waited, price),
        id=run.id if run else name,
        users=tuple(sorted({user for holding in held for user in holding.users})),
        pid=run.pid if run else None,
        command=run.command if run else None,
        workload=run.workload if run else None,
        started=round(run.started if run and run.started else first, 3),
        ended=round(max(holding.last for holding in held), 3),
        devices=len(devices),
        hours=round(hours, 6),
        verdict=verdict_of(_own_mean(main)),
        recommended=smaller.name if smaller else None,
        freeable_gpu_hours=round(freed, 6),
    )


def _own_mean(held: Sequence[Holding]) -> Reading:
    """The job's own activity, against the part of the device that it held.

    A background job has none: it would be blamed for the time in which it gave way.
    """
    own = [h for h in held if h.known_for == "job" and not (h.run and h.run.background)]
    if sum(holding.hours for holding in own) < sum(holding.hours for holding in held) / 2:
        return Reading()
    means: dict[str, Any] = {}
    for name in (*_OF_TIME, *_OF_THE_DEVICE):
        total = hours = 0.0
        for holding in own:
            if (value := getattr(holding.mean, name)) is not None:
                room = holding.part if holding.part and name in _OF_THE_DEVICE else 1
                total += min(1, value * holding.credit / room) * holding.hours
                hours += holding.hours
        means[name] = total / hours if hours else None
    return Reading(**means)


def _peak(held: Sequence[Holding], name: str) -> float | None:
    values = (getattr(holding.peak, name) for holding in held)
    return max((value for value in values if value is not None), default=None)


def _smaller_slice(held: Sequence[Holding], max_slowdown: float) -> Profile | None:
    info = replace(held[0].info, device="", uuid=None)  # like devices have like predictions
    sm_active, memory = _peak(held, "sm_active"), _peak(held, "memory_used_bytes")
    if sm_active is None or not memory:
        return None
    need, share = memory * slice_fit.PEAK_HEADROOM, device_share(info)
    smaller = [p for p in info.profiles if 1 / p.max_instances < share and need <= p.memory_bytes]
    if not smaller or slice_fit.reserves_memory(_steady(info, memory_used_bytes=memory)):
        return None
    dram_active = _peak(held, "dram_active")
    quick = _quick_profiles(
        info, _rounded_up(sm_active), dram_active and _rounded_up(dram_active), max_slowdown
    )
    serving = (profile for profile in smaller if profile.name in quick)
    return max(serving, key=lambda profile: profile.max_instances, default=None)


@lru_cache(maxsize=4096)
def _quick_profiles(
    info: DeviceInfo, sm_active: float, dram_active: float | None, max_slowdown: float
) -> frozenset[str]:
    busy = max(IDLE_BELOW * 2, sm_active)
    series = _steady(info, gr_active=busy, sm_active=sm_active, dram_active=dram_active)
    fits = slice_fit.slice_fits(series, 0, max_slowdown)
    return frozenset(fit.profile for fit in fits if fit.serves)


def _rounded_up(ratio: float) -> float:
    """To two digits, so that thousands of jobs share a few predictions, each on the safe side."""
    return float(Context(prec=2, rounding=ROUND_CEILING).create_decimal(f"{ratio:.4f}"))


def _steady(info: DeviceInfo, **values: Any) -> Series:
    builder = RunBuilder()
    builder.add([info, Point(device=info.device, time=1, seconds=1, **values)])
    return builder.run().series[0]
