"""How many runs a device takes at once. All of it is pure.

A run is first measured alone, which gives a guess. After that, the kernels launched in a second
by all runs together say whether a number pays.
"""

import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from gpuyard.model.units import format_percent, format_size

HEADROOM = 1.25  # above a run's peak memory
MOST_JOBS = 48  # the clients of one MPS server
_MOST_GUESSED, _MOST_CHOSEN = 8, 16
_FILLS_SMS, _FILLS_LOAD = 0.8, 0.4
_ALWAYS_BUSY = 0.9
_RUNS_TO_AN_SM = 3  # an SM that counts as active mostly has room for more warps
_WORTH_IT = 1.08  # times the work of fewer runs
# To double the number again, the work must have grown by this power of it.
_GROWTH, _GROWTH_PAST_GUESSES = 0.25, 0.85
_ANOTHER_JOB = 1.5  # times the rate of the last run that was alone
_RECENT = 8
_WITHOUT_GPU_FROM = 2  # runs, since one may have found its work done


class Footprint(NamedTuple):
    """A run that was alone. `load` is the most used of its arithmetic pipes and memory's bandwidth.

    One that `reserves` takes most of whatever memory it is shown.
    """

    cores: float
    host_bytes: int
    memory_bytes: int = 0
    reserves: bool = False
    busy: float | None = None
    sm_active: float | None = None
    load: float | None = None
    launches_s: float | None = None
    kind: str = ""


@dataclass(frozen=True)
class Findings:
    """Of the runs on one device. `rates` are launches a second, by the number of runs at once.

    More than `most_jobs` have run out of the host's memory, or of the policy's time.
    """

    alone: Footprint | None = None
    rates: Mapping[int, tuple[float, ...]] = field(default_factory=dict)
    needs: tuple[int, ...] = ()
    without_gpu: int = 0
    most_jobs: int = MOST_JOBS

    @property
    def need_bytes(self) -> int:
        """What the next run is likely to need, or 0. One run alone does not set it for many."""
        ranked = sorted(self.needs, reverse=True)
        return ranked[len(ranked) > 2] if ranked else 0

    @property
    def expected_bytes(self) -> int:
        """The same, also before any run has ended."""
        is_known = self.alone and not self.alone.reserves
        return self.need_bytes or (self.alone.memory_bytes if self.alone and is_known else 0)

    def with_alone(self, run: Footprint) -> "Findings":
        """The rates of another kind of run say nothing of this one."""
        if not run.memory_bytes:
            if (runs := self.without_gpu + 1) < _WITHOUT_GPU_FROM:
                return replace(self, without_gpu=runs)
            return replace(self, alone=run, rates={}, without_gpu=runs)
        rates = {}
        if run.launches_s:
            (before,) = self.rates.get(1, (run.launches_s,))
            if 1 / _ANOTHER_JOB < run.launches_s / before < _ANOTHER_JOB:
                rates = dict(self.rates)
            rates[1] = (run.launches_s,)
        return replace(self, alone=run, rates=rates, without_gpu=0)

    def with_gpu_use(self) -> "Findings":
        """After runs that used no GPU, one that does is measured alone."""
        is_stale = self.alone and not self.alone.memory_bytes
        return replace(self, alone=None, without_gpu=0) if is_stale else self

    def before(self, kind: str) -> "Findings":
        """That one program uses no GPU says nothing of another."""
        return self.with_gpu_use() if self.alone and self.alone.kind != kind else self

    def with_too_many(self, count: int) -> "Findings":
        """So many at once have failed together."""
        return replace(self, most_jobs=min(self.most_jobs, max(1, count // 2)))

    def with_rate(self, count: int, launches_s: float) -> "Findings":
        """While `count` runs were all at work."""
        recent = (*self.rates.get(count, ()), launches_s)[-_RECENT:]
        return replace(self, rates={**self.rates, count: recent})

    def with_need(self, memory_bytes: int) -> "Findings":
        """Of one more run."""
        return replace(self, needs=(*self.needs, memory_bytes)[-_RECENT:])


class Supply(NamedTuple):
    """What the runs on one device have between them. Without MPS they `take_turns`."""

    memory_bytes: int
    cores: float
    host_bytes: int | None
    take_turns: bool


class Choice(NamedTuple):
    """`topic` is the same for all reasons of one kind."""

    jobs: int
    topic: str
    why: str


def choose_count(found: Findings, supply: Supply, jobs: int | None, mem: int | None) -> Choice:
    """`jobs` and `mem` are the user's own word."""
    if jobs:
        return _least(Choice(jobs, "asked", "--jobs says so"), _by_memory(supply, mem or 0))
    if (run := found.alone) is None:
        return Choice(1, "unknown", "a run is measured alone first")
    bound = _least(
        Choice(_MOST_CHOSEN, "most", "that is the most without --jobs"),
        _by_memory(supply, mem or round(HEADROOM * found.expected_bytes)),
        Choice(found.most_jobs, "failed", "more than that ran out of time or of the host's memory"),
        _by_cores(supply, run),
        _by_host_memory(supply, run),
    )
    guess = _guess(run, supply.take_turns)
    rates = {n: statistics.median(seen) for n, seen in found.rates.items() if n <= bound.jobs}
    is_measured = guess.jobs > 1 and 1 in rates and len(rates) > 1
    return _least(_by_work(rates) if is_measured else guess, bound)


def _least(*choices: Choice) -> Choice:
    return min(choices, key=lambda choice: choice.jobs)


def _guess(run: Footprint, take_turns: bool) -> Choice:
    if not run.memory_bytes:
        return Choice(_MOST_GUESSED, "no GPU", "the runs so far have not used the GPU")
    if run.busy is None:
        return Choice(2, "guess", "the GPU does not say how busy a run keeps it")
    busy = f"one run alone keeps the GPU busy for {format_percent(run.busy)} of the time"
    if take_turns and run.busy >= _ALWAYS_BUSY:
        return Choice(1, "fills", f"{busy}, so turns would gain nothing")
    if take_turns or run.sm_active is None or run.load is None:
        return Choice(_copies_for(run.busy), "guess", busy)
    uses = f"one run alone uses {format_percent(run.sm_active)} of the SMs"
    if fills_a_gpu(run.sm_active, run.load):
        return Choice(1, "fills", f"{uses}, and fills the GPU")
    return Choice(_copies_for(max(run.load, run.sm_active / _RUNS_TO_AN_SM)), "guess", uses)


def fills_a_gpu(sm_active: float, load: float) -> bool:
    """Whether a copy beside it would only slow it."""
    return sm_active >= _FILLS_SMS and load >= _FILLS_LOAD


def _copies_for(share: float) -> int:
    """A power of two. Too many cost little, and too few cost a whole round of runs."""
    return max(2, 1 << math.ceil(math.log2(1 / max(share, 1 / _MOST_GUESSED))))


def _by_work(rates: Mapping[int, float]) -> Choice:
    best, before = 1, 1
    for count in sorted(rates):
        if rates[count] >= _WORTH_IT * rates[best]:
            best, before = count, best
    above = min((count for count in rates if count > best), default=None)
    if above:
        gain = f"{above} at once did {rates[above] / rates[1]:.2f} times the work of one"
        if best > 1:
            gain += f", and {best} did {rates[best] / rates[1]:.2f} times"
        return Choice(2 * best if 2 * best < above else best, "work", gain)
    growth = math.log(rates[best] / rates[before], best / before)
    grows = growth >= (_GROWTH if best < _MOST_GUESSED else _GROWTH_PAST_GUESSES)
    gain = f"{best} at once did {rates[best] / rates[1]:.2f} times the work of one"
    return Choice(2 * best if grows else best, "work", gain)


def _by_memory(supply: Supply, each_bytes: int) -> Choice:
    count = max(1, supply.memory_bytes // each_bytes) if each_bytes else MOST_JOBS
    each, whole = min(each_bytes, supply.memory_bytes), format_size(supply.memory_bytes)
    return Choice(count, "memory", f"a run may need {format_size(each)} of the {whole}")


def _by_cores(supply: Supply, run: Footprint) -> Choice:
    count = max(1, round(supply.cores / run.cores)) if run.cores else MOST_JOBS
    why = f"a run uses {run.cores:.1f} CPUs, and there are {supply.cores:.2g} for this device"
    return Choice(count, "CPUs", why)


def _by_host_memory(supply: Supply, run: Footprint) -> Choice:
    count = MOST_JOBS
    if supply.host_bytes is not None and run.host_bytes:
        count = max(1, int(supply.host_bytes / (HEADROOM * run.host_bytes)))
    return Choice(count, "host", f"a run takes {format_size(run.host_bytes)} of the host's memory")
