"""`report --html`: the time series, phases and slices of one run, or of two."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gpuyard.model.command import job_name
from gpuyard.model.units import format_duration, format_percent, format_size, format_watts
from gpuyard.profile.analysis import DeviceReport, Report, devices_used
from gpuyard.profile.comparison import Comparison
from gpuyard.profile.lines.findings import WAITS_FOR, place_of
from gpuyard.profile.recording.records import Trial
from gpuyard.profile.recording.series import Column, Run, Series
from gpuyard.profile.slowdown import along_trials
from gpuyard.profile.view import (
    FIGURES,
    FITS,
    device_title,
    measured_over,
    short_name,
    soft_advice,
    throughput_text,
    title,
)
from gpuyard.ui.html import render

_WIDTH = 860
_CURVE_HEIGHT = 170
_POINTS = 430  # in a line, however long the run: this bounds the page's size
_ACTIVITY = {
    "gpu_util": ("GPU-Util", "#8b949e"),
    "sm_active": ("SM active", "#2f81f7"),
    "tensor_active": ("tensor", "#2da44e"),
    "dram_active": ("DRAM", "#d4760a"),
}
_WORDS = {
    "figures": FIGURES,
    "waits_for": WAITS_FOR,
    "place_of": place_of,
    "short_name": short_name,
}


def report_page(
    runs: Sequence[Run], reports: Sequence[Report], comparison: Comparison | None
) -> str:
    """The page. It is made to be sent on, so it has no more of a command than its name."""
    shown = [
        {
            "title": title(report, job_name(" ".join(report.command)) if report.command else None),
            "notes": report.notes,
            "throughput": throughput_text(report.throughput) if report.throughput else None,
            "curve": _curve(report.trials, devices_used(run)[0].info.sm_count)
            if report.trials
            else None,
            "sections": list(map(_section, report.devices, devices_used(run))),
        }
        for run, report in zip(runs, reports, strict=True)
    ]
    return render(
        "gpuyard.profile",
        "report.html",
        runs=shown,
        comparison=comparison,
        fits=FITS,
        width=_WIDTH,
        **_WORDS,
    )


def report_fragment(report: Report) -> str:
    """For a notebook's cell, without the charts."""
    devices = [(one, device_title(one), measured_over(one)) for one in report.devices]
    heading = title(report, job_name(" ".join(report.command)) if report.command else None)
    values = {"report": report, "heading": heading, "devices": devices}
    return render("gpuyard.profile", "cell.html", **values, **_WORDS)


def _section(device: DeviceReport, series: Series) -> dict[str, Any]:
    elapsed = np.maximum(0, series.time - series.time[0] + series["seconds"][0])
    span_s = max(float(elapsed.max()), 0.001)
    x = elapsed / span_s * _WIDTH
    memory = series.info.memory_bytes or series.peak("memory_total_bytes")
    charts = (
        _chart(series, x, "Activity", _ACTIVITY, 1, format_percent, 170),
        _chart(
            series, x, "Memory", {"memory_used_bytes": ("used", "#a371f7")}, memory, format_size
        ),
        _chart(series, x, "Power", {"power_w": ("drawn", "#e5534b")}, None, format_watts),
    )
    return {
        "device": device,
        "title": device_title(device),
        "span": measured_over(device),
        "soft": soft_advice(device),
        "charts": [chart for chart in charts if chart["lines"]],
        "ticks": [(_WIDTH * n / 4, format_duration(span_s * n / 4)) for n in range(5)],
        "bands": [
            (phase, *(round(at / span_s * _WIDTH, 1) for at in (phase.start_s, phase.end_s)))
            for phase in device.phases
        ],
    }


def _curve(trials: Sequence[Trial], all_sms: int | None) -> dict[str, Any]:
    """Slowdown over SMs: each trial with its interval, and the line through them."""
    all_sms = all_sms or max(trial.sms for trial in trials)
    least, most = min(0.9, *(trial.low for trial in trials)), max(1.5, *(t.high for t in trials))

    def x(sms: float) -> float:
        return round(sms / all_sms * _WIDTH, 1)

    def y(slowdown: float) -> float:
        return round(_CURVE_HEIGHT * (most - slowdown) / (most - least), 1)

    counts = range(min(trial.sms for trial in trials), all_sms + 1)
    line = (f"{x(sms)} {y(along_trials(trials, sms, all_sms).expected)}" for sms in counts)
    return {
        "height": _CURVE_HEIGHT,
        "path": "M" + "L".join(line),
        "points": [(t, x(t.sms), y(t.slowdown), y(t.low), y(t.high)) for t in trials],
        "levels": [(y(level), f"{level:.2f}×") for level in np.linspace(1, most, 4)],
        "ticks": [(x(sms), sms) for sms in sorted({all_sms, *(trial.sms for trial in trials)})],
    }


def _chart(
    series: Series,
    x: Column,
    heading: str,
    lines: dict[str, tuple[str, str]],
    top: float | None,
    label: Callable[[float], str],
    height: int = 60,
) -> dict[str, Any]:
    peaks = {name: peak for name in lines if (peak := series.peak(name)) is not None}
    top = top or max(peaks.values(), default=0) or 1
    shares = (0, 0.25, 0.5, 0.75, 1) if height > 100 else (0, 1)
    return {
        "title": heading,
        "height": height,
        "levels": [(height * (1 - share), label(top * share)) for share in shares],
        "lines": [
            {"name": text, "colour": colour, "path": _path(x, height * (1 - series[name] / top))}
            for name, (text, colour) in lines.items()
            if name in peaks
        ],
    }


def _path(x: Column, y: Column) -> str:
    """The mean in each bin. The line breaks where the value is unknown."""
    bins = np.minimum(x / _WIDTH * _POINTS, _POINTS - 1).astype(int)
    known = np.isfinite(y)
    counts = np.bincount(bins[known], minlength=_POINTS)
    xs, ys = (np.bincount(bins[known], axis[known], _POINTS) / counts.clip(1) for axis in (x, y))
    steps, drawing = [], False
    for position in np.unique(bins):
        if counts[position]:
            point = f"{xs[position]:.1f} {ys[position]:.1f}"
            steps.append(f"L{point}" if drawing else f"M{point}h0")
        drawing = bool(counts[position])
    return "".join(steps)
