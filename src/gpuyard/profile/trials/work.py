"""How much slower a job's work went in one run than in another, where it gives no rate itself.

There are two witnesses. Launches count work, but a job may divide it otherwise on fewer SMs. The
GPU's counters rise with work, but a library may choose other kernels there: XLA's tuner has made
FP32 activity fall six times as far as the rate. So launches give the figure, and the counters must
bear it out.
"""

import math
import statistics
from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from gpuyard.profile.recording.series import Series

# The counters that rise with the work done, each with the level under which it is mostly noise.
# PCIe carries the job's launches and inputs.
_PIPES = dict.fromkeys(("tensor_active", "fp64_active", "fp32_active", "fp16_active"), 0.0003)
_TRAFFIC = {"dram_active": 0.001, "pcie_rx_bytes_s": 50e6}
# Indexing is done once for each block, and libraries choose their blocks by the SM count.
_LAST_RESORT = {"int_active": 0.001}
_ENOUGH_SHAPES = 3  # to outvote one that stands for several kernels in only one of the runs
_WITHIN = 1.15  # of each other, witnesses agree
_COUNTERS_APART = 1.2  # at most, from the lowest to the highest, where they stand alone


class Work(NamedTuple):
    """What rises with the work done in a second: counters by name, and launches by shape."""

    counters: Mapping[str, float]
    launches: Mapping[int, float]

    @property
    def is_seen(self) -> bool:
        """Whether there are launches, or any counter is above its noise."""
        least = _PIPES | _TRAFFIC | _LAST_RESORT
        return bool(self.launches) or any(n >= least[name] for name, n in self.counters.items())


class Figure(NamedTuple):
    """A slowdown, and how far the readings behind it are from it, as a share."""

    slowdown: float
    apart: float = 0


class Evidence(NamedTuple):
    """The slowdowns that the launches give, the best first, and those that the counters give."""

    launches: Sequence[Figure]
    counters: Sequence[float]

    def __str__(self) -> str:
        kinds = {
            "its launches": [figure.slowdown for figure in self.launches],
            "the GPU's counters": self.counters,
        }
        return "; ".join(
            f"{kind} say {' to '.join(dict.fromkeys(f'{x:.1f}×' for x in (min(xs), max(xs))))}"
            for kind, xs in kinds.items()
            if xs
        )

    @property
    def by_counters(self) -> Figure | None:
        """Their median, whether they agree or not."""
        return _median([(slowdown, 1) for slowdown in self.counters]) if self.counters else None

    @property
    def by_launches(self) -> Figure | None:
        """What the counters bear out, unless that is two different figures."""
        likely = [one for one in self.launches if _among(one.slowdown, self.counters)]
        agreed = all(_among(one.slowdown, [likely[0].slowdown]) for one in likely)
        return likely[0] if likely and agreed else None

    @property
    def agreed(self) -> Figure | None:
        """None where there is no evidence, or it conflicts."""
        if self.launches:
            return self.by_launches
        alike = self.counters and max(self.counters) <= _COUNTERS_APART * min(self.counters)
        return self.by_counters if alike else None

    def allows(self, slowdown: float) -> bool:
        """Whether a figure from elsewhere is within the range of all this."""
        return _among(slowdown, [*(one.slowdown for one in self.launches), *self.counters])


def counters_of(steady: Series) -> dict[str, float]:
    """A pipe's activity is a share of cycles, so it counts with the clock."""
    clock = steady.mean("sm_clock_mhz") or 1
    highest = steady.peak("max_sm_clock_mhz") or clock
    counters = {
        name: (steady.mean(name) or 0) * clock / highest for name in (*_PIPES, *_LAST_RESORT)
    }
    return counters | {name: steady.mean(name) or 0 for name in _TRAFFIC}


def evidence_of(whole: Sequence[Work], part: Sequence[Work]) -> Evidence:
    """From the runs on the whole device, and those on a part of it."""
    counters = _ratios(whole, part, _PIPES | _TRAFFIC) or _ratios(whole, part, _LAST_RESORT)
    before, after = _mean_launches(whole), _mean_launches(part)
    shapes = [(rate / after[shape], rate) for shape, rate in before.items() if shape in after]
    launches = [_median(shapes)] if shapes else []
    if before and after and len(shapes) < _ENOUGH_SHAPES:
        launches.append(Figure(sum(before.values()) / sum(after.values())))
    return Evidence(launches, counters)


def _ratios(whole: Sequence[Work], part: Sequence[Work], least: Mapping[str, float]) -> list[float]:
    ratios = []
    for name in least:
        before, after = (
            statistics.mean(run.counters.get(name, 0) for run in runs) for runs in (whole, part)
        )
        if before >= least[name] and after > 0:
            ratios.append(before / after)
    return ratios


def _mean_launches(runs: Sequence[Work]) -> dict[int, float]:
    """A tuner may choose other shapes in each run, so a shape counts where it was seen."""
    shapes = {shape for run in runs for shape in run.launches}
    return {
        shape: statistics.mean(run.launches[shape] for run in runs if shape in run.launches)
        for shape in shapes
    }


def _median(weighted: Sequence[tuple[float, float]]) -> Figure:
    middle = _middle([(math.log(ratio), weight) for ratio, weight in weighted])
    apart = _middle([(abs(math.log(ratio) - middle), weight) for ratio, weight in weighted])
    return Figure(math.exp(middle), apart)


def _middle(weighted: Sequence[tuple[float, float]]) -> float:
    """The weighted median."""
    values, weights = zip(*sorted(weighted), strict=True)
    half, below = sum(weights) / 2, list(accumulate(weights))
    return float(values[bisect_left(below, half)] + values[bisect_right(below, half)]) / 2


def _among(slowdown: float, others: Sequence[float]) -> bool:
    return not others or min(others) / _WITHIN <= slowdown <= max(others) * _WITHIN
