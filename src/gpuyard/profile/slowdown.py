"""How much slower a job would run with fewer SMs and less memory bandwidth.

Without trials, each busy sample is predicted from the slice's share of the SMs and of the memory
bandwidth. The work is estimated from occupancy, the busiest pipe and memory traffic, and is taken
to come in kernels wider than the mean. Narrow kernels slow a little too.

Idle time hides slower kernels only in a launch-bound job, whose host does not wait for each one.
Such a job is known by its PCIe traffic, as measured on Hopper. Any other job, and one with no PCIe
counters, is taken to wait for its kernels.

The expected figure has the weights that fit measured jobs best. The cautious one assumes more work,
that idle time hides at most four fifths of it, and that a throttled clock stays as it was. It is at
least the 90th percentile of the samples' expected slowdown.

To fit the weights, `benchmarks/prediction.py tuning` records each job and times it under MPS at
five sizes. `held_out` then judges them on jobs that chose no weight; once such a job has helped to
choose one, it is a tuning job. MPS keeps all the memory bandwidth and L2, so no measurement checks
the terms in `bandwidth_share`. docs/measured.md has the errors.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuyard.profile.recording.records import Trial
from gpuyard.profile.recording.series import Column, Series
from gpuyard.profile.verdict import IDLE_BELOW

# An active SM often holds a warp or two, and could take more blocks at no cost. What must spread
# over fewer SMs is the work: a blend of warp slots, the busiest pipe and memory traffic. All
# weights were chosen on the tuning jobs of benchmarks/prediction.py.
_BY_OCCUPANCY = 0.5
_PIPES = ("tensor_active", "fp64_active", "fp32_active", "fp16_active", "int_active")
_WIDER = 4.5  # counters give the mean width of kernels, and the work is in those this much wider
# As memory nears saturation, warps only wait, so fewer SMs would do as well.
_SATURATED = 0.9  # the most of its bandwidth that DRAM reaches
_KNEE = 4
_CAUTIOUS_PERCENTILE = 90
# A GPU fetches each launch over PCIe, and sends back a ninth as much. A copy to it sends back less.
_LAUNCHING_BYTES_S = 40e6, 400e6
_SENT_FOR_LAUNCHES = 0.075, 0.2


class _Assumptions(NamedTuple):
    """What the counters cannot show."""

    margin: float  # on the work
    by_dram: float  # a job that waits on each read, as in decoding, needs SMs to hide that
    per_halving: float  # of its SM activity: even narrow kernels slow with each halving of the SMs
    per_wait: float  # more of that, for the share of time in which the GPU waits for its host
    exposed: tuple[float, float]  # of a launch-bound job's extra time, at 0% and at 100% busy
    to_saturate: float  # of the SMs: fewer cannot keep the memory busy


_EXPECTED = _Assumptions(
    margin=1, by_dram=0.2, per_halving=0.2, per_wait=0.5, exposed=(-0.4, 1), to_saturate=0.2
)
_AT_WORST = _Assumptions(
    margin=1.3, by_dram=0.6, per_halving=0.75, per_wait=1, exposed=(0.2, 0.6), to_saturate=0.35
)


class Slowdown(NamedTuple):
    """Run time on the slice over run time as recorded. `measured` says that a trial gave it."""

    expected: float
    cautious: float
    measured: bool = False


def slowdown_on(
    steady: Series, trials: Sequence[Trial], sms: int, bandwidth_share: float = 1
) -> Slowdown | None:
    """From the trials of `gpuyard try` where there are any, and else from the counters."""
    all_sms = steady.info.sm_count or 1
    if not trials:
        return predict_slowdown(steady, sms / all_sms, bandwidth_share)
    on_sms = along_trials(trials, sms, all_sms)
    # A trial had all the bandwidth. On a MIG slice, the same bytes take at least this long.
    busy, dram = steady.mean("gr_active") or 1, most_bandwidth(steady)
    if dram is None or bandwidth_share >= 1:
        return on_sms
    least = round(1 - busy + dram / _SATURATED / bandwidth_share, 2)
    is_guessed = steady.mean("dram_active") is None and least > on_sms.expected
    is_measured = on_sms.measured and not is_guessed
    return Slowdown(max(on_sms.expected, least), max(on_sms.cautious, least), is_measured)


def most_bandwidth(series: Series) -> float | None:
    """The share that it used. Where that was not measured, the most that its SMs could draw."""
    if (dram := series.mean("dram_active")) is not None:
        return dram
    sm, busy = series.mean("sm_active"), series.mean("gr_active") or series.mean("gpu_util") or 1
    return None if sm is None else _SATURATED * min(busy, sm / _EXPECTED.to_saturate)


def along_trials(trials: Sequence[Trial], sms: int, all_sms: int) -> Slowdown:
    """Between trials, run time is taken to be a straight line in 1 / SMs.

    The cautious figure there is that of the next smaller trial, since more SMs are never slower.
    """
    points = sorted({**{t.sms: t.slowdown for t in trials}, all_sms: 1.0}.items())
    for count, slowdown in points:
        if count == min(sms, all_sms):
            return Slowdown(slowdown, slowdown, count == sms)
    above = max(1, next(at for at, (count, _) in enumerate(points) if count > sms))
    (few, slow), (many, quick) = points[above - 1], points[above]
    slope = max(0.0, (slow - quick) / (1 / few - 1 / many))
    expected = round(max(1, quick + slope * (1 / sms - 1 / many)), 2)
    if sms < few:  # at worst, the smallest trial kept all its SMs at work
        return Slowdown(max(expected, slow), round(max(expected, slow * few / sms), 2))
    return Slowdown(expected, max(expected, slow))


def predict_slowdown(series: Series, sm_share: float, bandwidth_share: float) -> Slowdown | None:
    """The shares are of the device that was measured. None without a busy sample of SM activity."""
    keep = (series.busy >= IDLE_BELOW) & np.isfinite(series["sm_active"])
    if not keep.any():
        return None

    def column(name: str) -> Column:
        return np.nan_to_num(series[name][keep]).astype(np.float64)

    sm, dram, seconds = column("sm_active"), column("dram_active"), column("seconds")
    busy = series.busy[keep].clip(0, 1)
    pipes = np.maximum.reduce([column(name) for name in _PIPES])
    clock = np.nan_to_num(series["sm_clock_mhz"][keep] / series["max_sm_clock_mhz"][keep], nan=1)
    working = 1 - np.minimum(1, dram / busy / _SATURATED) ** _KNEE
    occupancy = series["sm_occupancy"][keep]
    # Where occupancy was not recorded, every active SM counts as full.
    slots = np.where(np.isfinite(occupancy), _BY_OCCUPANCY * occupancy, sm)
    width = np.minimum(1, _WIDER * sm / busy)
    launching = _is_launch_bound(column("pcie_rx_bytes_s"), column("pcie_tx_bytes_s"))
    waiting = np.where(launching, 0, 1 - busy)

    def on_sms(assumed: _Assumptions, clock: Column | float) -> Column:
        work = np.minimum(sm, (slots + assumed.by_dram * dram) * working + pipes)
        per_halving = (assumed.per_halving + assumed.per_wait * waiting) * sm * working
        extra = clock * np.maximum(
            assumed.margin * work * (1 / sm_share - 1 / np.maximum(width, sm_share)),
            per_halving * -math.log2(sm_share),
        )
        exposed = np.where(launching, np.interp(busy, (0, 1), assumed.exposed).clip(0), 1)
        for_memory = dram / _SATURATED * (assumed.to_saturate / sm_share - 1)
        slowdown: Column = np.maximum.reduce([1 + extra * exposed, busy + extra, 1 + for_memory])
        return slowdown

    at_most = np.nan_to_num(series["dram_active"][keep], nan=most_bandwidth(series) or 0)
    # A job at the power limit is expected to regain its clock.
    expected = np.maximum(on_sms(_EXPECTED, clock), at_most / bandwidth_share)
    worst = np.maximum(on_sms(_AT_WORST, 1), 1 + at_most * (1 / bandwidth_share - 1))
    mean = float(np.average(expected, weights=seconds))
    cautious = max(
        mean,
        float(np.average(worst, weights=seconds)),
        float(np.percentile(expected, _CAUTIOUS_PERCENTILE)),
    )
    return Slowdown(round(mean, 2), round(cautious, 2))


def _is_launch_bound(received: Column, sent: Column) -> NDArray[np.bool_]:
    """Whether the host launches kernels all the time, and so does not wait for each to end."""
    (least, most), (low, high) = _LAUNCHING_BYTES_S, _SENT_FOR_LAUNCHES
    return (
        (least < received) & (received < most) & (low * received < sent) & (sent < high * received)
    )
