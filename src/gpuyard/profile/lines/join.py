"""Joining a device's operations with samples of the stack, on a grid of time. All of it is pure.

py-spy gives only the samples that differ from the one before, so a line is taken to last until the
next of those. That is on average one sample too late, which would blame a line for the wait that
follows it. But samples come at random, and then the delay can be undone exactly: at each change,
one sample's time is moved from the old line to the new one. So a line's sums are right on
average, and a short one's may come out below 0.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from gpuyard.profile.lines.windows import Span, Times, Work
from gpuyard.profile.recording.traces import KernelTime, LineTime, Trace

_CELL_S = 1e-4
# Between kernels that were both queued, the GPU pauses by itself: for longer after a long one.
_OWN_PAUSE_S, _OWN_PAUSE_SHARE = (2e-6, 1e-5), 0.1
_BRIEF_S = 3e-4  # a gap between launches, rather than other work
_MOST_LINES, _MOST_KERNELS = 64, 8
NO_SITE, _NOT_SAMPLED = -1, -2


class Lines(NamedTuple):
    """A thread's site from each of its `times`, until the `end`."""

    times: Times
    sites: np.ndarray
    end: float
    rate: float


class Activity(NamedTuple):
    """Of one device. Its counters showed no kernel in the times that are `still`.

    Each piece of `work` comes with the names of its kernels.
    """

    device: str
    sm_count: int
    spans: Sequence[Span]
    work: Sequence[tuple[Work, Mapping[int, str]]]
    still: Sequence[tuple[float, float]]


def traces_of(
    activity: Activity,
    lines: Lines | None,
    edges: Sequence[float],
    kernel_id: Callable[[str], int],
) -> Iterator[Trace]:
    """One for the time between each two `edges`, if anything is known of that."""
    grid = edges[0] + _CELL_S * np.arange(math.ceil((edges[-1] - edges[0]) / _CELL_S) + 1)
    columns = _on_grid(activity, grid)
    sites = _sites_on_grid(lines, grid)
    for start, end in pairwise(edges):
        part = slice(*np.searchsorted(grid[:-1], (start, end)))
        here = {name: column[part] for name, column in columns.items()}
        traced, idle = here["traced"], here["traced"] * here["idle"]
        before = sites[max(0, part.start - 1) :][:1]
        line_times = _line_times(before, sites[part], here, lines.rate) if lines else ()
        kernels = _kernel_times(activity, start, end)
        if line_times or traced.any():
            wide_s = sum(s * min(1, n / activity.sm_count) for (_, n), s in kernels.items())
            yield Trace(
                uuid=activity.device,
                time=round(end, 3),
                seconds=_rounded(end - start),
                traced_s=_rounded(traced.sum() * _CELL_S),
                idle_s=_rounded(idle.sum() * _CELL_S),
                copying_s=_rounded((traced * here["copying"]).sum() * _CELL_S),
                kernel_s=_rounded(sum(kernels.values())),
                wide_s=_rounded(wide_s),
                lines=line_times,
                kernels=tuple(
                    KernelTime(kernel_id(name), blocks, _rounded(seconds))
                    for (name, blocks), seconds in kernels.most_common(_MOST_KERNELS)
                ),
            )


def _on_grid(activity: Activity, grid: Times) -> dict[str, Times]:
    """For each cell, the share of it that is so."""
    start, end, name, blocks = (
        np.concatenate([np.empty(0), *(work[field] for work, _ in activity.work)])
        for field in range(4)
    )
    with_host = (name == 0) & (blocks == 0)
    starts, ends = _merged(start[~with_host], end[~with_host])
    own_pause = np.clip(_OWN_PAUSE_SHARE * (ends - starts), *_OWN_PAUSE_S)[:-1]
    bridged = np.where(starts[1:] - ends[:-1] <= own_pause, starts[1:], ends[:-1])
    starts, ends = _merged(starts, np.append(bridged, ends[-1:]))
    busy = _covered(starts, ends, grid)
    is_brief = starts[1:] - ends[:-1] < _BRIEF_S
    spans = np.array([span[:2] for span in activity.spans]).reshape(-1, 2)
    return {
        "traced": _covered(*_merged(*spans.T), grid),
        "still": _covered(*_merged(*np.array(activity.still).reshape(-1, 2).T), grid),
        "idle": 1 - busy,
        "copying": np.minimum(1 - busy, _covered(*_merged(start[with_host], end[with_host]), grid)),
        "brief": _covered(ends[:-1][is_brief], starts[1:][is_brief], grid),
    }


def _merged(start: Times, end: Times) -> tuple[Times, Times]:
    """In order, and without overlaps."""
    order = np.argsort(start)
    start, end = start[order], np.maximum.accumulate(end[order])
    opens = np.flatnonzero(start > np.concatenate([[-np.inf], end[:-1]]))
    return start[opens], end[np.append(opens[1:], len(end))[: len(opens)] - 1]


def _covered(start: Times, end: Times, grid: Times) -> Times:
    if not len(start):
        return np.zeros(len(grid) - 1)
    total = np.cumsum(end - start)
    times = np.column_stack([start, end]).ravel()
    so_far = np.interp(grid, times, np.column_stack([total - (end - start), total]).ravel())
    return np.clip(np.diff(so_far) / np.diff(grid), 0, 1)


def _sites_on_grid(lines: Lines | None, grid: Times) -> np.ndarray:
    cells = grid[:-1]
    if lines is None:
        return np.full(len(cells), _NOT_SAMPLED)
    change = np.searchsorted(lines.times, cells + _CELL_S, "right") - 1
    return np.where((change >= 0) & (cells < lines.end), lines.sites[change], _NOT_SAMPLED)


def _line_times(
    before: np.ndarray, sites: np.ndarray, here: Mapping[str, Times], rate: float
) -> tuple[LineTime, ...]:
    """The longest, after the cell `before`. The rest count as having no site."""
    every = np.concatenate([before, sites])
    present, counts = np.unique(every, return_counts=True)
    kept = [_NOT_SAMPLED, *present[np.argsort(-counts)[:_MOST_LINES]]]
    present, index = np.unique(np.where(np.isin(every, kept), every, NO_SITE), return_inverse=True)
    old, new = index[:-1], index[1:]
    is_change = (old != new) & (every[:-1] != _NOT_SAMPLED) & (sites != _NOT_SAMPLED)

    def held(shares: Times) -> np.ndarray:
        return np.bincount(new, shares * _CELL_S, len(present))

    def undelayed(shares: Times) -> np.ndarray:
        moved = (traced := here["traced"] * shares) * is_change / rate
        gained, lost = (np.bincount(side, moved, len(present)) for side in (new, old))
        return np.asarray(held(traced) + gained - lost)

    columns = [held(np.ones(len(sites))), held(here["still"]), held(here["traced"])]
    columns += [undelayed(here[name]) for name in ("idle", "copying", "brief")]
    return tuple(
        LineTime(int(site), *map(_rounded, row))
        for site, row in zip(present, np.array(columns).T, strict=True)
        if site != _NOT_SAMPLED
    )


def _kernel_times(activity: Activity, start: float, end: float) -> Counter[tuple[str, int]]:
    """Seconds, by name and blocks."""
    times: Counter[tuple[str, int]] = Counter()
    for work, names in activity.work:
        seconds = np.minimum(work.end, end) - np.maximum(work.start, start)
        ours = (seconds > 0) & (work.name > 0)
        pairs = np.column_stack([work.name[ours], work.blocks[ours]])
        kinds, index = np.unique(pairs, axis=0, return_inverse=True)
        sums = np.bincount(index.ravel(), seconds[ours], len(kinds))
        for (name, blocks), total in zip(kinds.tolist(), sums.tolist(), strict=True):
            times[names.get(name, "?"), blocks] += total
    return times


def _rounded(seconds: float) -> float:
    return round(float(seconds), 5)
