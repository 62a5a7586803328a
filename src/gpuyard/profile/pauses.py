"""Judging a run in which the GPU stands still for seconds at a time."""

import numpy as np
from msgspec.structs import replace

from gpuyard.model.reading import Reading
from gpuyard.model.units import format_duration, format_percent
from gpuyard.profile.advice import TRY_LINES, Diagnosis, diagnose_job
from gpuyard.profile.recording.series import Series
from gpuyard.profile.verdict import IDLE_BELOW, busy_share

_PAUSE_FROM_S = 1.0
_TIMES = {1: "once", 2: "twice"}  # more pauses than that are how the job runs
_MOST_PAUSED = 0.75  # of the run


def diagnose_run(steady: Series, mean: Reading) -> Diagnosis:
    """Explain a run. Over long pauses, its `mean` would call a well-fed job starved of data."""
    job_bytes = steady.peak("job_memory_bytes")
    whole = diagnose_job(mean, job_bytes)
    if whole.verdict != "starved":
        return whole
    working, pauses_s = _apart_from_pauses(steady)
    if not (pauses_s and len(working)):
        return whole
    at_work, paused = working.summary(), sum(pauses_s) / steady.seconds
    between = diagnose_job(at_work, job_bytes)
    if between.verdict in ("starved", "idle"):
        return whole
    pauses = (
        f"The GPU stood still {_TIMES.get(len(pauses_s), f'{len(pauses_s)} times')}, for "
        f"{format_duration(sum(pauses_s))} or {format_percent(paused)} of the run."
    )
    if len(pauses_s) in _TIMES and paused <= _MOST_PAUSED:
        note = f"{pauses} The verdict is on the rest."
        return replace(between, notes=(*between.notes, note))
    advice = (
        "Find what the host does in those pauses, such as loading data, evaluating or saving a "
        "checkpoint, and overlap that with the GPU's work."
    )
    state = between.verdict if between.verdict != "unknown" else None
    busy = f"busy {format_percent(busy_share(at_work))} of the time"
    evidence = (*whole.evidence, f"{pauses} In between, it was {state or busy}.")
    return replace(whole, evidence=evidence, advice=(advice, TRY_LINES))


def _apart_from_pauses(steady: Series) -> tuple[Series, list[float]]:
    """The samples outside the pauses, and how long each pause was."""
    idle = np.concatenate(([False], steady.busy < IDLE_BELOW, [False]))
    starts, stops = np.flatnonzero(idle[1:] != idle[:-1]).reshape(-1, 2).T
    elapsed = np.concatenate(([0], steady["seconds"].cumsum(dtype=np.float64)))
    lengths_s = elapsed[stops] - elapsed[starts]
    long = lengths_s >= _PAUSE_FROM_S
    working = np.ones(len(steady), bool)
    for start, stop in zip(starts[long], stops[long], strict=True):
        working[start:stop] = False
    return steady.where(working), lengths_s[long].tolist()
