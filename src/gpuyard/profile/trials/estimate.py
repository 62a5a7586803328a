"""From runs of a job to its slowdowns, and to the run that would tell the most."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from msgspec import Struct

from gpuyard.profile.recording.records import Throughput, Trial
from gpuyard.profile.recording.series import Series
from gpuyard.profile.slowdown import along_trials

MOST_REPEATS = 3
# The counters that rise with the work done, each with the level under which it is mostly noise.
# PCIe carries the job's launches and inputs.
_PIPES = dict.fromkeys(("tensor_active", "fp64_active", "fp32_active", "fp16_active"), 0.0003)
_TRAFFIC = {"dram_active": 0.001, "pcie_rx_bytes_s": 50e6}
# Indexing is done once for each block, and libraries choose their blocks by the SM count.
_LAST_RESORT = {"int_active": 0.001}
_STEADY_WITHIN = 0.2
# From one process to the next, a job's rate moves by this much, and by more while it waits for
# the host: a launch-bound job's by up to 30%.
_NOISE, _NOISE_OF_HOST = 0.01, 0.1
_LEAST_BELIEVABLE = 0.7  # no job is this much faster on fewer SMs: the runs were of unlike work
_ERRORS = 2  # in an interval, on each side


class Measured(Struct, frozen=True, kw_only=True):
    """One run. `counters` rise with the work done in a second; `busy` is a share of its time."""

    memory_bytes: int
    throughput: Throughput | None
    counters: dict[str, float]
    busy: float


def work_counters(steady: Series) -> dict[str, float]:
    """A pipe's activity is a share of cycles, so it counts with the clock."""
    clock = steady.mean("sm_clock_mhz") or 1
    highest = steady.peak("max_sm_clock_mhz") or clock
    counters = {
        name: (steady.mean(name) or 0) * clock / highest for name in (*_PIPES, *_LAST_RESORT)
    }
    return counters | {name: steady.mean(name) or 0 for name in _TRAFFIC}


def shows_work(steady: Series) -> bool:
    """Whether any counter is above its noise."""
    least = _PIPES | _TRAFFIC | _LAST_RESORT
    return any(count >= least[name] for name, count in work_counters(steady).items())


def is_steady(work: Series) -> bool:
    """Whether its thirds are about as busy. They are not while a job compiles or tunes kernels."""
    thirds = np.array_split(np.nan_to_num(work.busy), 3)
    if not len(thirds[-1]):
        return False
    means = [float(third.mean()) for third in thirds]
    return max(means) - min(means) <= _STEADY_WITHIN * max(means)


def by_counters(whole: Sequence[Measured], part: Sequence[Measured]) -> tuple[float, float] | None:
    """The median of the counters' slowdowns, and how far they are from it, as a share."""
    ratios = _log_ratios(whole, part, _PIPES | _TRAFFIC) or _log_ratios(whole, part, _LAST_RESORT)
    if not ratios:
        return None
    middle = statistics.median(ratios)
    return math.exp(middle), statistics.median(abs(ratio - middle) for ratio in ratios)


def trial_of(sms: int, whole: Sequence[Measured], part: Sequence[Measured]) -> Trial | None:
    """None where neither the job nor the counters give a rate."""
    counted = by_counters(whole, part)
    noise = _NOISE + _NOISE_OF_HOST * (1 - min(1, whole[0].busy))
    own = [[run.throughput for run in runs if run.throughput] for runs in (whole, part)]
    if all(own):
        (before, first), (after, second) = (_rate(some, noise) for some in own)
        slowdown, error, rate_from = before / after, math.hypot(first, second), own[0][0].rate_from
    elif counted and counted[0] >= _LEAST_BELIEVABLE:
        slowdown, rate_from = counted[0], "counters"
        error = math.hypot(counted[1], *(noise / math.sqrt(len(runs)) for runs in (whole, part)))
    else:
        return None
    reach = math.exp(_ERRORS * error)
    return Trial(
        sms=sms,
        memory_bytes=part[0].memory_bytes,
        slowdown=max(0.001, round(slowdown, 3)),
        low=round(slowdown / reach, 3),
        high=round(slowdown * reach, 3),
        rate_from=rate_from,
        runs=len(part),
        by_counters=round(counted[0], 3) if counted else None,
        counters_apart=round(counted[1], 3) if counted else None,
    )


def next_size(
    sizes: Sequence[int],
    trials: Mapping[int, Trial],
    all_sms: int,
    limit: float,
    predicted: Callable[[int], float | None],
) -> int | None:
    """The size that is likeliest to be the smallest within `limit`; None once that is known."""
    serving = min((sms for sms, t in trials.items() if t.slowdown <= limit), default=all_sms)
    failing = max(
        (sms for sms, t in trials.items() if t.slowdown > limit and sms < serving), default=0
    )
    unknown = [sms for sms in sorted(sizes) if failing < sms < serving]
    if not unknown:
        return None
    for sms in unknown:
        guess = (
            along_trials(list(trials.values()), sms, all_sms).expected if trials else predicted(sms)
        )
        if guess is None or len(trials) > 1:  # two guesses have not settled it, so halve
            return unknown[len(unknown) // 2]
        if guess <= limit:
            return sms
    return unknown[-1]


def in_doubt(trials: Mapping[int, Trial], limit: float) -> int | None:
    """A size whose noise could change the answer, while more runs are worth their time."""
    surely = min((sms for sms, trial in trials.items() if trial.high <= limit), default=math.inf)
    for sms, trial in sorted(trials.items()):
        if sms < surely and trial.low <= limit < trial.high and trial.runs < MOST_REPEATS:
            return sms
    return None


def _log_ratios(
    whole: Sequence[Measured], part: Sequence[Measured], least: Mapping[str, float]
) -> list[float]:
    ratios = []
    for name in least:
        before, after = (
            statistics.mean(run.counters.get(name, 0) for run in runs) for runs in (whole, part)
        )
        if before >= least[name] and after > 0:
            ratios.append(math.log(before / after))
    return ratios


def _rate(runs: Sequence[Throughput], noise: float) -> tuple[float, float]:
    """The median rate, and its standard error as a share. Runs that agree lower the noise."""
    rates = [run.rate for run in runs]
    if len(rates) > 1:
        noise = max(noise / 2, statistics.stdev(map(math.log, rates)))
    within = statistics.mean(run.error for run in runs)
    return statistics.median(rates), math.hypot(noise, within) / math.sqrt(len(rates))
