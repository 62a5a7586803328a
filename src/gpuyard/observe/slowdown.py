"""How much slower a job would run with fewer SMs and less memory bandwidth."""

from typing import NamedTuple

import numpy as np

from gpuyard.observe.series import Column, Series
from gpuyard.observe.verdict import IDLE_BELOW

_STALLED_PER_DRAM = 0.7
_CAUTIOUS_PERCENTILE = 90


class Slowdown(NamedTuple):
    """Run time on the slice over run time as measured."""

    expected: float
    cautious: float


def predict_slowdown(series: Series, sm_share: float, bandwidth_share: float) -> Slowdown | None:
    """The shares are of the device that was measured. None without a busy sample of SM activity."""
    keep = (series.busy >= IDLE_BELOW) & np.isfinite(series["sm_active"])
    if not keep.any():
        return None

    def column(name: str) -> Column:
        return np.nan_to_num(series[name][keep]).astype(np.float64)

    sm, dram, seconds = column("sm_active"), column("dram_active"), column("seconds")
    pipes = np.maximum.reduce([column(f"{p}_active") for p in ("tensor", "fp64", "fp32", "fp16")])
    clock = np.nan_to_num(series["sm_clock_mhz"][keep] / series["max_sm_clock_mhz"][keep], nan=1)
    work = np.maximum(pipes, sm - _STALLED_PER_DRAM * dram) * clock
    expected = np.maximum.reduce([np.ones_like(sm), work / sm_share, dram / bandwidth_share])
    worst = np.maximum(1 - sm + sm / min(1, sm_share), dram / bandwidth_share)
    mean = float(np.average(expected, weights=seconds))
    cautious = max(
        mean,
        float(np.average(worst, weights=seconds)),
        float(np.percentile(expected, _CAUTIOUS_PERCENTILE)),
    )
    return Slowdown(round(mean, 2), round(cautious, 2))
