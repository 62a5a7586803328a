"""Measuring runs from samples: one that is alone, and the work of several. All of it is pure."""

import statistics
from collections import deque
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from gpuyard.batch.count import HEADROOM, Footprint
from gpuyard.model.reading import Reading
from gpuyard.profile.verdict import IDLE_BELOW, busiest_pipe, busy_share
from gpuyard.run.tally import Counts

SAMPLE_EVERY_S = 0.25
_STEADY_S = 1.5  # of work without a break, in which its memory does not grow
_FITFUL_S, _FITS_OF_WORK = 30.0, 3  # the same, for a run that works now and then
_ENOUGH_S = 120.0  # after that
_MOST_SAMPLES = 1024
_WINDOW_S = 2.0
_JAX_POOL, _POOL_TOLERANCE = 0.75, 0.002  # of the memory that it is shown, in one allocation
_POOL_HEADROOM = 1.02
_OTHER_POOLS_FROM = 0.88  # vLLM and TensorFlow
_SERVED_FROM = 0.7  # of a cap


class Sample(NamedTuple):
    """A run that is alone, since the sample before. Its counts and `cpu_s` are since its start."""

    time: float
    reading: Reading
    memory_bytes: int
    launches: int
    cpu_s: float
    host_bytes: int

    @property
    def busy(self) -> float | None:
        """The share of the time in which its device ran a kernel."""
        return None if self.reading.suspect else busy_share(self.reading)


class SoloGauge:
    """Follows one run that is alone. Its start-up is no measure of it."""

    def __init__(self, began: float) -> None:
        self._began, self._steady_from = began, float("inf")
        self._samples = deque([Sample(began, Reading(), 0, 0, 0, 0)], _MOST_SAMPLES)

    @property
    def is_steady(self) -> bool:
        """Whether it has been measured."""
        return self._steady_from < float("inf")

    @property
    def has_enough(self) -> bool:
        """Whether more samples would change nothing."""
        return self._samples[-1].time > self._steady_from + _ENOUGH_S

    def add(self, sample: Sample) -> None:
        """Take in the next."""
        self._samples.append(sample)
        if self.is_steady or not sample.memory_bytes:
            return
        for span_s in (_STEADY_S, _FITFUL_S):
            span = self._since(sample.time - span_s)
            works = _works(span)
            is_at_it = all(works) if span_s == _STEADY_S else sum(works) >= _FITS_OF_WORK
            if is_at_it and span[0].memory_bytes >= sample.memory_bytes:
                self._steady_from = span[0].time
                return

    def footprint(self, reserves: bool) -> Footprint:
        """Once it is steady. The longer it has worked, the more of its beginning is left out."""
        now = self._samples[-1].time
        span = self._since(min(now - _STEADY_S, self._steady_from + (now - self._steady_from) / 3))
        first, last = span[0], span[-1]
        seconds = last.time - first.time
        cores = max(0, last.cpu_s - first.cpu_s) / seconds
        run = Footprint(cores, last.host_bytes, last.memory_bytes, reserves)
        rate = (last.launches - first.launches) / seconds
        return _with_activity(run._replace(launches_s=rate or None), span[1:])

    def footprint_of_brief(self, run: Footprint) -> Footprint:
        """For one that has ended first. Its start-up counts if that was most of it."""
        every = list(self._samples)
        run = run._replace(memory_bytes=max(run.memory_bytes, *(s.memory_bytes for s in every)))
        working = [one for one, works in zip(every[1:], _works(every), strict=True) if works]
        is_mostly_work = 2 * len(working) >= len(every) - 1
        samples = (working[1:-1] or working) if is_mostly_work else every[1:]
        return _with_activity(run, samples) if samples else run._replace(busy=0)

    def _since(self, time: float) -> list[Sample]:
        """With the last one before that."""
        every = list(self._samples)
        return every[max((i for i, one in enumerate(every) if one.time <= time), default=0) :]


def _works(span: Sequence[Sample]) -> list[bool]:
    """For each but the first. Beside a lender, the device's activity need not be the run's."""
    launched = span[-1].launches > span[0].launches or not span[-1].launches
    return [
        one.launches > before.launches
        or (launched and bool(one.memory_bytes) and (one.busy or 0) >= IDLE_BELOW)
        for before, one in pairwise(span)
    ]


def _with_activity(run: Footprint, samples: Sequence[Sample]) -> Footprint:
    busy = [one.busy for one in samples if one.busy is not None]
    run = run._replace(busy=statistics.fmean(busy) if busy else None)
    counted = [s.reading for s in samples if s.reading.sm_active is not None and s.busy is not None]
    if not counted:
        return run
    return run._replace(
        sm_active=statistics.fmean(one.sm_active or 0 for one in counted),
        load=statistics.fmean(max(busiest_pipe(one), one.dram_active or 0) for one in counted),
    )


def _has_fixed_pool(counts: Counts, shown_bytes: int) -> bool:
    """Whether a run has taken JAX's pool, which never grows."""
    return shown_bytes > 0 and abs(counts.largest_bytes / shown_bytes - _JAX_POOL) < _POOL_TOLERANCE


def reserves(counts: Counts, peak_bytes: int, shown_bytes: int, had_all: bool) -> bool:
    """Whether a run's peak may be only a share of the memory that it was shown."""
    least_bytes = (_OTHER_POOLS_FROM if had_all else _SERVED_FROM) * shown_bytes
    return _has_fixed_pool(counts, shown_bytes) or 0 < least_bytes <= peak_bytes


def least_cap(counts: Counts, shown_bytes: int) -> int:
    """How far the cap of a run at work may be lowered. One that only looks like a pool may grow."""
    headroom = _POOL_HEADROOM if _has_fixed_pool(counts, shown_bytes) else HEADROOM
    return round(headroom * counts.peak_bytes)


class RateGauge:
    """The launches a second of the same runs, over windows in which all of them were at work."""

    def __init__(self) -> None:
        self._since, self._before = 0.0, dict[int, int]()

    def add(self, now: float, launches: Mapping[int, int]) -> float | None:
        """Take in each run's count. Gives a rate at the end of a window."""
        before, seconds = self._before, now - self._since
        is_same = before.keys() == launches.keys() and all(before.values())
        if is_same and seconds < _WINDOW_S:
            return None
        if is_same and any(launches[run] == before[run] for run in before):
            return None  # the window goes on, since a long step may have been launched at once
        self._since, self._before = now, dict(launches)
        return (sum(launches.values()) - sum(before.values())) / seconds if is_same else None
