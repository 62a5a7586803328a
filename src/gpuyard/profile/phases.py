"""The parts of a run: start-up, steady work, and stretches with one verdict."""

from bisect import insort
from collections.abc import Sequence
from itertools import groupby, pairwise

import numpy as np
from msgspec import Struct

from gpuyard.profile.recording.series import Column, Series
from gpuyard.profile.verdict import IDLE_BELOW, Verdict, verdict_of

_BINS = 120
SHORTEST_PHASE = 0.03  # of the run


class Phase(Struct, frozen=True, kw_only=True):
    """A stretch of a run. Times are seconds from the start of its first sample.

    Where the verdict is by the job's own kernels, they ran for the share `traced_busy`.
    """

    start_s: float
    end_s: float
    verdict: Verdict
    gpu_util: float | None
    sm_active: float | None
    traced_busy: float | None = None


def steady_span(series: Series) -> tuple[int, int]:
    """The samples after start-up and before exit. All of them, if there is too little to tell."""
    first = int(np.argmax(series["job_processes"] > 0))  # what ran before was another job's
    for column in (series.busy, series["gpu_util"]):  # the second for copies only
        busy = np.nan_to_num(column).astype(np.float64)
        busy[:first] = 0
        if busy.max(initial=0) >= IDLE_BELOW:
            return steady_within(busy)
    return first, len(series)


def steady_within(busy: Column) -> tuple[int, int]:
    """The same, for the share of each sample in which a kernel ran.

    Start-up is the longest opening that is on the whole under half as busy as the later work, so
    a burst of loading or tuning does not end it.
    """
    active = np.flatnonzero(busy >= IDLE_BELOW)
    if not len(active):
        return 0, len(busy)
    first, stop = int(active[0]), int(active[-1]) + 1
    level = busy[(first + stop) // 2 : stop].mean()
    # The last part is left out of the search: one closing burst does not make all else start-up.
    shortfall = np.cumsum(level / 2 - busy[first : stop - (stop - first) // 4 - 1])
    start = first + int(shortfall.argmax()) + 1 if shortfall.max(initial=0) > 0 else first
    if stop - start < 4:
        return start, stop
    # A sample beside one that is left out is part work, part not.
    return start + (start > 0), stop - (stop < len(busy))


def steady_part(series: Series) -> Series:
    """The samples of `steady_span`."""
    return series.part(*steady_span(series))


def phases_of(series: Series) -> tuple[Phase, ...]:
    """By the counters."""
    return tuple(phase_of(series, *stretch) for stretch in stretches_of(series))


def stretches_of(series: Series, cuts: Sequence[int] = ()) -> list[tuple[int, int]]:
    """Samples with one verdict. A stretch too short to matter joins the one before it.

    They part where the counters change, and at `cuts`, which the counters may not show.
    """
    edges = np.unique(np.linspace(0, len(series), _BINS + 1).astype(int)).tolist()
    bins = [(a, b, verdict_of(series.part(a, b).summary())) for a, b in pairwise(edges)]
    shortest = max(2, SHORTEST_PHASE * len(series))
    starts, last = [0], None
    for verdict, alike in groupby(bins, key=lambda found: found[2]):
        spans = list(alike)
        if spans[-1][1] - spans[0][0] >= shortest and verdict != last:
            starts += [spans[0][0]] if last else []
            last = verdict
    for cut in cuts:
        if all(abs(cut - edge) >= shortest for edge in (*starts, len(series))):
            insort(starts, cut)
    return list(pairwise([*starts, len(series)]))


def phase_of(series: Series, start: int, stop: int) -> Phase:
    """The samples from `start` up to `stop`, by the counters."""
    origin, part = series.time[0] - series["seconds"][0], series.part(start, stop)
    return Phase(
        start_s=round(float(part.time[0] - part["seconds"][0] - origin), 2) or 0.0,
        end_s=round(float(part.time[-1] - origin), 2),
        verdict=verdict_of(part.summary()),
        gpu_util=part.mean("gpu_util"),
        sm_active=part.mean("sm_active"),
    )
