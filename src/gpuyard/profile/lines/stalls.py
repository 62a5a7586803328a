"""From a device's traces to its stalls and its kernels. All of it is pure."""

import re
from collections import defaultdict
from collections.abc import Mapping

import numpy as np
from msgspec import Struct
from msgspec.structs import astuple

from gpuyard.profile.advice import gain_without
from gpuyard.profile.recording.traces import Cause, LineTime, Site, Tracing

_LEAST_SHARE = 0.005
_MOST = 20
_COPYING_FROM, _BRIEF_FROM = 0.3, 0.5
_WELL_TRACED_S = 0.02
_SYNCS = re.compile(r"\.(item|cpu|tolist|numpy|get|synchronize|block_until_ready)\(\)")
_SYNC_UP_TO = 0.25  # of a line's time in which the GPU is idle: for the rest, the line waits for it

Shares = Mapping[tuple[Site | None, Cause], float]  # None stands for all that have no site


class Stall(Struct, frozen=True, kw_only=True):
    """A line at which the GPU ran no kernel for `idle_share` of the run.

    Without that, the job would be at most `gain` times as fast.
    """

    file: str
    line: int
    function: str
    source: str
    call: str | None
    cause: Cause
    idle_share: float
    gain: float


class Kernel(Struct, frozen=True, kw_only=True):
    """`time_share` is of all kernels' time. Most of it was in launches of so many `blocks`."""

    name: str
    time_share: float
    blocks: int


def between(tracing: Tracing, start: float, end: float) -> Tracing:
    """The traces whose middle is in that time."""
    inside = [one for one in tracing.traces if start <= one.time - one.seconds / 2 <= end]
    return tracing._replace(traces=inside)


def idle_shares(tracing: Tracing, busy: float | None) -> Shares:
    """A site's share of the samples, times how often the GPU was found idle under it.

    A rare stall may fall between the windows. The sites that were hardly traced divide the idle
    time that the others leave unexplained, if the counters give the share that was `busy`.
    Else they count as idle as the others.
    """
    times = _times(tracing)
    sampled_s = sum(one.seconds for one in times)
    rates = {one.site: _idle_rate(one) for one in times if one.traced_s >= _WELL_TRACED_S}
    rare = [one for one in times if one.site not in rates]
    explained_s = sum(one.seconds * rates.get(one.site, 0) for one in times)
    rare_s, still_s = sum(one.seconds for one in rare), sum(one.still_s for one in rare)
    for one in rare:
        if busy is None:
            guess = explained_s / (sampled_s - rare_s) if explained_s else 0
        else:
            left_s = (1 - busy) * sampled_s - explained_s - still_s
            guess = max(0, min(1, left_s / rare_s + one.still_s / one.seconds))
        rates[one.site] = _idle_rate(one, guess, min(one.seconds, _WELL_TRACED_S) - one.traced_s)
    shares: dict[tuple[Site | None, Cause], float] = defaultdict(float)
    for one in times:
        site = tracing.sites.get(one.site)
        shares[site, _cause(site, one)] += one.seconds / sampled_s * rates[one.site]
    return dict(shares)


def sampled_seconds(tracing: Tracing) -> float:
    """For which the lines are known."""
    return sum(one.seconds for trace in tracing.traces for one in trace.lines)


def untraced_share(tracing: Tracing) -> float:
    """Of the samples, at sites under which the GPU was hardly ever traced."""
    times = _times(tracing)
    rare_s = sum(one.seconds for one in times if one.traced_s < _WELL_TRACED_S)
    return rare_s / sum(one.seconds for one in times) if times else 0


def stalls_of(shares: Shares) -> tuple[Stall, ...]:
    """One for each line, the longest first. It has the cause and the call that cost most."""
    lines: dict[tuple[str, int], dict[tuple[Site, Cause], float]] = defaultdict(dict)
    for (site, cause), share in shares.items():
        if site:
            lines[site.file, site.line][site, cause] = share
    stalls = []
    for parts in lines.values():
        if (share := sum(parts.values())) >= _LEAST_SHARE:
            cause = next(iter(by_cause(dict(parts.items()))))
            site, _ = max((key for key in parts if key[1] == cause), key=parts.__getitem__)
            stalls.append(
                Stall(
                    file=site.file,
                    line=site.line,
                    function=site.function,
                    source=site.source,
                    call=site.call,
                    cause=cause,
                    idle_share=round(share, 4),
                    gain=gain_without(share),
                )
            )
    return tuple(sorted(stalls, key=lambda stall: -stall.idle_share)[:_MOST])


def by_cause(shares: Shares) -> dict[Cause, float]:
    """The shares of all lines together, the largest first."""
    sums: dict[Cause, float] = defaultdict(float)
    for (_, cause), share in shares.items():
        sums[cause] += share
    return dict(sorted(sums.items(), key=lambda item: -item[1]))


def kernels_of(tracing: Tracing) -> tuple[Kernel, ...]:
    """Those that take most of the time."""
    launches: dict[str, dict[int, float]] = defaultdict(lambda: defaultdict(float))
    for one in (one for trace in tracing.traces for one in trace.kernels):
        launches[tracing.kernels.get(one.kernel, "?")][one.blocks] += one.seconds
    if not (all_s := sum(trace.kernel_s for trace in tracing.traces)):
        return ()
    kernels = (
        Kernel(
            name=name,
            time_share=round(min(1, sum(seconds.values()) / all_s), 4),
            blocks=max(seconds, key=seconds.__getitem__),
        )
        for name, seconds in launches.items()
    )
    return tuple(sorted(kernels, key=lambda kernel: -kernel.time_share)[:_MOST])


def _times(tracing: Tracing) -> list[LineTime]:
    sums: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(6))
    for trace in tracing.traces:
        for one in trace.lines:
            sums[one.site] += astuple(one)[1:]
    return [LineTime(site, *row.tolist()) for site, row in sums.items() if row[0]]


def _idle_rate(time: LineTime, guess: float = 0, guessed_s: float = 0) -> float:
    known_s = time.traced_s + max(0, guessed_s)
    rate = (time.idle_s + guess * max(0, guessed_s)) / known_s if known_s else 0
    return min(1, max(time.still_s / time.seconds, rate))


def _cause(site: Site | None, time: LineTime) -> Cause:
    if site and site.cause:
        return site.cause
    if time.idle_s > 0 and time.copying_s >= _COPYING_FROM * time.idle_s:
        return "copy"
    if site and _SYNCS.search(site.source) and time.idle_s < _SYNC_UP_TO * time.traced_s:
        return "sync"
    return "launches" if time.idle_s > 0 and time.brief_s >= _BRIEF_FROM * time.idle_s else "cpu"
