"""From runs of a job to its slowdowns, and to the run that would tell the most."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from msgspec import Struct

from gpuyard.profile.recording.records import Throughput, Trial
from gpuyard.profile.recording.series import Series
from gpuyard.profile.slowdown import along_trials
from gpuyard.profile.trials.work import Evidence, Work, evidence_of

MOST_REPEATS = 3
_STEADY_WITHIN = 0.2
# From one process to the next, a job's rate moves by this much, and by more while it waits for
# the host: a launch-bound job's by up to 30%.
_NOISE, _NOISE_OF_HOST = 0.01, 0.1
_LEAST_BELIEVABLE = 0.7  # no job is this much faster on fewer SMs: the runs were of unlike work
_SURELY_LONGER = 1.2  # than a run of fixed duration, with its start and its end
_SAME_WORK = 0.05
_ERRORS = 2  # in an interval, on each side


class Measured(Struct, frozen=True, kw_only=True):
    """One run. `busy` is a share of its time."""

    memory_bytes: int
    throughput: Throughput | None
    work: Work
    busy: float


def is_steady(work: Series) -> bool:
    """Whether its thirds are about as busy. They are not while a job compiles or tunes kernels."""
    thirds = np.array_split(np.nan_to_num(work.busy), 3)
    if not len(thirds[-1]):
        return False
    means = [float(third.mean()) for third in thirds]
    return max(means) - min(means) <= _STEADY_WITHIN * max(means)


def trial_of(sms: int, whole: Sequence[Measured], part: Sequence[Measured]) -> Trial | None:
    """None where the evidence is missing, or conflicts."""
    evidence = _evidence_in(whole, part)
    counted, launched, agreed = evidence.by_counters, evidence.by_launches, evidence.agreed
    noise = _NOISE + _NOISE_OF_HOST * (1 - min(1, whole[0].busy))
    own = [[run.throughput for run in runs if run.throughput] for runs in (whole, part)]
    longer = None
    if all(own):
        (before, first), (after, second) = (_rate(some, noise) for some in own)
        slowdown, error, rate_from = before / after, math.hypot(first, second), own[0][0].rate_from
        longer = slowdown if rate_from == "run-time" else None
    if not all(own) or (longer and not _is_of_fixed_work(longer, evidence)):
        # A run time that grew, but not as the work slowed, is itself evidence that conflicts.
        if agreed is None or (longer or 1) > _SURELY_LONGER:
            return None
        slowdown, rate_from = agreed.slowdown, "counters"
        error = math.hypot(agreed.apart, _error_of_work(whole, part, noise))
    if slowdown < _LEAST_BELIEVABLE:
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
        by_counters=round(counted.slowdown, 3) if counted else None,
        counters_apart=round(counted.apart, 3) if counted else None,
        by_launches=round(launched.slowdown, 3) if launched else None,
    )


def why_no_trial(sms: int, whole: Sequence[Measured], part: Sequence[Measured]) -> str:
    """The cause, where `trial_of` gives None, and what to do."""
    said = [str(_evidence_in(whole, part)) or "neither launches nor the GPU's counters show work"]
    before, after = whole[0].throughput, part[0].throughput
    if before and after:
        own = "its run time" if before.rate_from == "run-time" else "its own rate"
        said.insert(0, f"{own} says {before.rate / after.rate:.1f}×")
    return (
        f"the slowdown on {sms} SMs is unknown: {'; '.join(said)}.\n"
        "Give --rate or --metrics, with a figure that is higher when the job is faster. If it was "
        "still compiling, a longer --duration may do."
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


def _evidence_in(whole: Sequence[Measured], part: Sequence[Measured]) -> Evidence:
    return evidence_of([run.work for run in whole], [run.work for run in part])


def _is_of_fixed_work(longer: float, evidence: Evidence) -> bool:
    """Whether run time measures the job. That of `wrk -d` is the same however slow the job is."""
    if longer > _SURELY_LONGER:
        return evidence.allows(longer)
    agreed = evidence.agreed
    return agreed is not None and abs(agreed.slowdown / longer - 1) <= _SAME_WORK


def _error_of_work(whole: Sequence[Measured], part: Sequence[Measured], noise: float) -> float:
    """From how far each run's own figure is from those of its like."""
    sides = (
        [_evidence_in([run], part).agreed for run in whole],
        [_evidence_in(whole, [run]).agreed for run in part],
    )
    known = ([one.slowdown for one in side if one] or [1] for side in sides)
    return math.hypot(*(_standard_error(figures, noise) for figures in known))


def _rate(runs: Sequence[Throughput], noise: float) -> tuple[float, float]:
    """The median rate, and its standard error as a share."""
    rates, within = [run.rate for run in runs], statistics.mean(run.error for run in runs)
    return statistics.median(rates), _standard_error(rates, noise, within)


def _standard_error(figures: Sequence[float], noise: float, within: float = 0) -> float:
    """As a share. Runs that agree lower the noise, and runs that differ raise it."""
    if len(figures) > 1:
        noise = max(noise / 2, statistics.stdev(map(math.log, figures)))
    return math.hypot(noise, within) / math.sqrt(len(figures))
