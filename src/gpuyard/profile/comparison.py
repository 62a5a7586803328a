"""Whether a change helped: two reports side by side."""

import math
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from gpuyard.model.units import format_duration, format_percent
from gpuyard.profile.analysis import DeviceReport, Report
from gpuyard.profile.lines.findings import place_of
from gpuyard.profile.lines.stalls import Stall
from gpuyard.profile.recording.records import Throughput

_NOISE = 0.03
_LEAST_STALL = 0.02
Change = Literal["gone", "new", "less", "more", "same"]
_WORDS = {"gone": "no longer waits", "less": "waits less", "more": "waits more", "new": "now waits"}


class StallChange(Struct, frozen=True, kw_only=True):
    """A line's share of each run. It is 0 where the line was no stall."""

    place: str
    source: str
    before: float
    after: float
    change: Change


class Comparison(Struct, frozen=True, kw_only=True):
    """`devices` are those of the later run."""

    simulated: bool
    conclusion: tuple[str, ...]
    stalls: tuple[StallChange, ...]
    devices: tuple[DeviceReport, ...]
    before: Report
    after: Report


def compare(before: Report, after: Report) -> Comparison:
    """What changed. Activity shows how well the GPU is used; only rates and run time show speed."""
    lines = [_change_of_use(before.devices, after.devices)]
    both_finished = all(one.exit_code == 0 and not one.stopped for one in (before, after))
    if before.throughput and after.throughput:
        lines += _by_own_figures(before.throughput, after.throughput)
    elif both_finished and before.wall_s and after.wall_s:
        ratio = before.wall_s / after.wall_s
        times = f"{format_duration(before.wall_s)} against {format_duration(after.wall_s)}"
        if abs(ratio - 1) <= _NOISE:
            lines.append(f"Both took about as long ({times}).")
        else:
            speed = f"{ratio:.2f}× as fast" if ratio > 1 else f"{1 / ratio:.2f}× as slow"
            lines.append(f"If both did the same work, the second is {speed} ({times}).")
    elif any(one.exit_code or one.stopped for one in (before, after)):
        lines.append("A run failed or was cut short, so only --rate or --metrics can show speed.")
    if {device.name for device in before.devices} != {device.name for device in after.devices}:
        lines.append("The runs were on unlike devices, and activity is a share of each.")
    stalls = _stall_changes(before, after)
    lines = [*_what_changed(stalls), *lines]
    if _has_lines(before) != _has_lines(after):
        lines.append("Only one of the runs has lines, so their stalls cannot be compared.")
    simulated = before.simulated or after.simulated
    return Comparison(
        simulated=simulated,
        conclusion=tuple(lines),
        stalls=stalls,
        devices=after.devices,
        before=before,
        after=after,
    )


def _change_of_use(before: Sequence[DeviceReport], after: Sequence[DeviceReport]) -> str:
    """SM activity is unknown, or partly a neighbour's, in a run that is judged by its traces."""
    is_traced = any(device.traced_busy is not None for device in (*before, *after))
    what = "The share of time with a kernel running" if is_traced else "SM activity"
    figure = kernels_ran if is_traced else attrgetter("sm_active")
    old, new = _mean(map(figure, before)), _mean(map(figure, after))
    if old is None or new is None:
        return f"{what} is unknown in one run or both, so use cannot be compared."
    if abs(new - old) <= max(0.002, _NOISE * old) or format_percent(new) == format_percent(old):
        return f"{what} is about the same: {format_percent(new)}."
    way = "rose" if new > old else "fell"
    return f"{what} {way} from {format_percent(old)} to {format_percent(new)}."


def kernels_ran(device: DeviceReport) -> float | None:
    """The share of the time, by whatever its verdict rests on."""
    return device.gr_active if device.traced_busy is None else device.traced_busy


def _what_changed(stalls: Sequence[StallChange]) -> Iterator[str]:
    for change, words in _WORDS.items():
        if places := [one.place for one in stalls if one.change == change]:
            yield f"The GPU {words} at {', '.join(places)}."
    same = [one for one in stalls if one.change == "same"]
    if places := [one.place for one in same if one.after >= one.before + _NOISE]:
        yield f"At {', '.join(places)} the share rose only because the run is shorter."
    if places := [one.place for one in same if one.after <= one.before - _NOISE]:
        yield f"At {', '.join(places)} the share fell only because the run is longer."


def _has_lines(report: Report) -> bool:
    return any(device.has_lines for device in report.devices)


def _stall_changes(before: Report, after: Report) -> tuple[StallChange, ...]:
    """A mend moves and rewrites lines, so failing their text they are paired by their cause."""
    if not (_has_lines(before) and _has_lines(after)):
        return ()
    old, new = _mean_stalls(before), _mean_stalls(after)
    pairs: list[tuple[Stall | None, Stall | None]] = []
    for likeness in (attrgetter("function", "source"), attrgetter("function", "cause")):
        for one in list(old):
            alike = (other for other in new if likeness(other) == likeness(one))
            if other := min(alike, key=lambda other: abs(other.line - one.line), default=None):
                pairs.append((one, other))
                old.remove(one)
                new.remove(other)
    changes, longer = [], _seconds(after) / _seconds(before)
    for first, second in (*pairs, *((one, None) for one in old), *((None, one) for one in new)):
        was, now = (round(one.idle_share, 4) if one else 0 for one in (first, second))
        if (stall := second or first) and max(was, now) >= _LEAST_STALL:
            place, change = place_of(stall), _change(was, now, longer)
            changes.append(
                StallChange(place=place, source=stall.source, before=was, after=now, change=change)
            )
    return tuple(sorted(changes, key=lambda one: -max(one.before, one.after)))


def _seconds(report: Report) -> float:
    return max(0.01, *(device.seconds for device in report.devices))


def _mean_stalls(report: Report) -> list[Stall]:
    """Over its devices, the longest first."""
    means: dict[tuple[str, int], Stall] = {}
    for stall in (stall for device in report.devices for stall in device.stalls):
        earlier = means.get(place := (stall.file, stall.line))
        share = stall.idle_share / len(report.devices) + (earlier.idle_share if earlier else 0)
        means[place] = replace(stall, idle_share=share)
    return sorted(means.values(), key=lambda stall: -stall.idle_share)


def _change(old: float, new: float, longer: float) -> Change:
    """The second run is so many times `longer`. Other lines' changes move a share too."""
    in_seconds = new * longer - old
    if new <= old - _NOISE:
        if in_seconds > -min(_NOISE, old / 4):
            return "same"
        return "gone" if new < _LEAST_STALL / 2 else "less"
    if new < old + _NOISE or (old >= _LEAST_STALL / 2 and in_seconds < _NOISE):
        return "same"
    return "new" if old < _LEAST_STALL / 2 else "more"


def _by_own_figures(before: Throughput, after: Throughput) -> Iterator[str]:
    if before.rate_from != after.rate_from:
        yield "Their rates were measured in unlike ways, and cannot be compared."
        return
    ratio, rates = after.rate / before.rate, f"{before.rate:.4g} against {after.rate:.4g}"
    if abs(ratio - 1) <= max(_NOISE, 2 * math.hypot(before.error, after.error)):
        yield f"Throughput is about the same ({rates})."
    else:
        yield f"The second has {ratio:.2f}× the throughput ({rates})."
    if before.latency_s and after.latency_s:
        old, new = (f"{1000 * one.latency_s:.3g} ms" for one in (before, after) if one.latency_s)
        yield f"Mean latency went from {old} to {new}."


def _mean(figures: Iterable[float | None]) -> float | None:
    known = [figure for figure in figures if figure is not None]
    return sum(known) / len(known) if known else None
