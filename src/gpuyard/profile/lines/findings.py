"""What a device's traces add to its report: the stalls, advice that fits them, and a verdict."""

import os
from collections.abc import Mapping
from itertools import groupby

import numpy as np
from msgspec.structs import replace

from gpuyard.model.reading import Reading
from gpuyard.model.units import format_duration
from gpuyard.model.units import format_percent as percent
from gpuyard.profile.advice import Diagnosis, diagnose_job, lead_for_copies, up_to
from gpuyard.profile.lines.stalls import (
    Stall,
    by_cause,
    idle_shares,
    sampled_seconds,
    untraced_share,
)
from gpuyard.profile.phases import SHORTEST_PHASE, steady_within
from gpuyard.profile.recording.series import Series
from gpuyard.profile.recording.traces import Cause, Tracing
from gpuyard.profile.verdict import COPYING_FROM, STARVED_BELOW, busy_share

WAITS_FOR: Mapping[Cause, str] = {
    "workers": "the loader's workers",
    "loading": "data that is loaded in the main process",
    "cpu": "work on the CPU",
    "file": "a file",
    "copy": "a copy to or from the host",
    "waiting": "a lock, a queue or a sleep",
    "launches": "many small launches",
    "sync": "the next launches after a sync",
    "compiling": "compiling",
}
_ADVICE: Mapping[Cause, str] = {
    "workers": "give the loader more workers and persistent_workers, or make each item cheaper.",
    "loading": "give the loader workers (num_workers), so that it loads while the GPU works.",
    "cpu": "do that work less often, on the GPU, or in another process while the GPU goes on.",
    "file": "read or write less, or less often, or do it from another thread.",
    "copy": "keep that data on the GPU, or copy it with pinned memory and non_blocking, ahead.",
    "waiting": "have what it waits for ready beforehand, or take the wait out of the loop.",
    "launches": "use a larger batch, fuse kernels (torch.compile, jit), or replay a CUDA graph.",
    "sync": "read results back less often, so that the next kernels are queued in time.",
    "compiling": "give the compiled code the same shapes each time.",
}
WORTH_MENDING = 0.03  # of the run
_FEW_TRACED_S, _UNSURE_FROM, _UNKNOWN_FROM = 0.2, 0.05, 0.4
_WELL_SAMPLED_FROM, _OTHERS_WORK_FROM = 0.5, 0.1  # of the run
_LASTING_S = 1.0


def place_of(stall: Stall) -> str:
    """`train.py:31`."""
    return f"{os.path.basename(stall.file)}:{stall.line}"


def traced_steady_span(series: Series) -> tuple[int, int] | None:
    """The samples after start-up and before exit, where only the traces can tell."""
    traced = [
        trace for trace in (series.tracing.traces if series.tracing else ()) if trace.traced_s
    ]
    if np.isfinite(series.busy).any() or not traced:
        return None
    first, stop = steady_within(np.array([1 - one.idle_s / one.traced_s for one in traced]))
    times = traced[first].time - traced[first].seconds, traced[stop - 1].time
    middles = series.time - series["seconds"] / 2
    start, stop = np.searchsorted(middles, times).tolist()
    return (start := min(start, len(series) - 1)), max(stop, start + 1)


def traced_changes(series: Series) -> list[int]:
    """The samples at which the job turns starved or well fed, and stays so."""
    traced = [one for one in (series.tracing.traces if series.tracing else ()) if one.traced_s]
    shortest_s, times = max(_LASTING_S, SHORTEST_PHASE * series.seconds), []
    for _, alike in groupby(traced, key=lambda one: 1 - one.idle_s / one.traced_s < STARVED_BELOW):
        some = list(alike)
        if (end := some[-1].time) - (start := some[0].time - some[0].seconds) >= shortest_s:
            times += [start, end]
    return [int(at) for at in np.searchsorted(series.time - series["seconds"] / 2, times)]


def after_compiling(series: Series, start: int, stop: int) -> int:
    """Tuning keeps the GPU busy, and so passes for work. Compiling that goes on is a stall."""
    if (tracing := series.tracing) is None:
        return start
    compiles = {number for number, site in tracing.sites.items() if site.cause == "compiling"}
    ends = (one.time for one in tracing.traces if any(t.site in compiles for t in one.lines))
    after = int(np.searchsorted(series.time - series["seconds"], max(ends, default=0)))
    return after if start < after <= (start + stop) // 2 else start


def traced_busy(tracing: Tracing, causes: Mapping[Cause, float], gpu_util: float | None) -> float:
    """The share of the time in which the job's own kernels ran.

    GPU-Util bounds it, since that covers long pauses too, but counts copies.
    """
    if causes:  # the lines are sampled throughout, where the windows hold too few long pauses
        idle = sum(causes.values())
    else:
        traced_s = sum(trace.traced_s for trace in tracing.traces)
        idle = sum(trace.idle_s for trace in tracing.traces) / traced_s if traced_s else 0
    return max(0, min(1 - idle, 1 if gpu_util is None else gpu_util))


def counts_others_work(reading: Reading, tracing: Tracing) -> bool:
    """Whether the counters of a shared device show clearly more than the job's own kernels."""
    own = traced_busy(tracing, by_cause(idle_shares(tracing, None)), None)
    return (busy_share(reading) or 0) >= own + _OTHERS_WORK_FROM


def diagnose_by_traces(
    reading: Reading, tracing: Tracing, causes: Mapping[Cause, float], job_bytes: float | None
) -> Diagnosis | None:
    """Where no counters show the job alone. A kernel is as wide as its blocks allow."""
    traced_s, copying_s, kernel_s, wide_s = (
        sum(getattr(trace, name) for trace in tracing.traces)
        for name in ("traced_s", "copying_s", "kernel_s", "wide_s")
    )
    if not (traced_s and kernel_s):
        return None
    if reading.gpu_util is None and untraced_share(tracing) >= _UNKNOWN_FROM:
        return None
    busy = traced_busy(tracing, causes, reading.gpu_util)
    reading = replace(reading, gr_active=busy, sm_active=busy * wide_s / kernel_s, suspect=None)
    found = diagnose_job(reading, job_bytes)
    note = "No counters show this job alone, so the verdict is by its own kernels."
    if busy < STARVED_BELOW and copying_s >= COPYING_FROM * traced_s:
        copies = f"Copies to and from the host took {percent(copying_s / traced_s)} of the time."
        lead, evidence = lead_for_copies(1 - busy), (found.evidence[0], copies)
        found = replace(found, verdict="transfer-bound", lead=lead, evidence=evidence)
        found = replace(found, advice=(f"For the copies: {_ADVICE['copy']}",))
    elif found.verdict in ("compute-bound", "unknown"):  # the latter for want of DRAM activity
        note += " It cannot tell arithmetic from waiting for memory."
        lead = "The GPU is busy. Feeding it faster gains little."
        found = replace(found, verdict="compute-bound", lead=lead, evidence=found.evidence[:1])
    return replace(found, notes=(*found.notes, note))


def with_stalls(
    found: Diagnosis,
    stalls: tuple[Stall, ...],
    causes: Mapping[Cause, float],
    tracing: Tracing,
    has_busy: bool,
    seconds: float,
) -> Diagnosis:
    """Where lines are known, what they show takes the place of general advice on waiting.

    A device `has_busy` if its counters say how much of the time it worked, in a run of
    so many `seconds`.
    """
    if (traced_s := sum(trace.traced_s for trace in tracing.traces)) < _FEW_TRACED_S:
        note = f"Only {format_duration(traced_s)} of its work was traced, so this is rough."
        found = replace(found, notes=(*found.notes, note))
    if is_unsure := not has_busy and (untraced := untraced_share(tracing)) >= _UNSURE_FROM:
        note = (
            f"For {percent(untraced)} of the run, the job was at lines under which the GPU was "
            "not traced, so a stall there may be missed. Let it run for longer."
        )
        found = replace(found, notes=(*found.notes, note))
    if causes and (sampled := sampled_seconds(tracing) / seconds) < _WELL_SAMPLED_FROM:
        note = f"Lines are known for only {percent(sampled)} of the run. Their shares are of that."
        found, is_unsure = replace(found, notes=(*found.notes, note)), True
    worst = [cause for cause, share in causes.items() if share >= WORTH_MENDING]
    if not (worst and stalls):
        if causes and not is_unsure:
            none = f"No line keeps the GPU waiting for even {percent(WORTH_MENDING)} of the run."
            found = replace(found, evidence=(*found.evidence, none))
        return found
    advice = []
    for cause in worst:
        its = [one for one in stalls if one.cause == cause and one.idle_share >= WORTH_MENDING]
        places = list(map(place_of, its[:3]))
        if not places and cause != worst[0]:
            continue
        where = f" at {', '.join(places)}" if places else ""
        advice.append(f"For {WAITS_FOR[cause]}{where}: {_ADVICE[cause]}")
    first = stalls[0]
    share, what = first.idle_share, f"{WAITS_FOR[first.cause]}, at {place_of(first)}"
    if worst[0] == "launches":  # which no one line is to blame for
        share, what = causes["launches"], f"{WAITS_FOR['launches']}, at all lines together"
    lead = (
        f"The GPU waits {percent(share)} of the run for {what}. Without that, the job could be "
        f"{up_to(share)}."
    )
    if found.verdict in ("starved", "transfer-bound", "unknown", "idle"):
        return replace(found, lead=lead, advice=tuple(advice))
    if found.verdict in ("narrow", "latency-bound"):
        lead = f"{found.lead} {lead}"
    return replace(found, lead=lead, advice=(*advice, *found.advice))
