"""The end of a run in which the GPU did nothing: after the job left, or while it hung."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuyard.model.units import GIB, format_duration, format_size
from gpuyard.profile.advice import HELD_FROM_BYTES
from gpuyard.profile.lines.stalls import between
from gpuyard.profile.recording.series import Series
from gpuyard.profile.verdict import IDLE_BELOW

_NOTED_FROM_S = 2.5
# Saving a result and exiting may take a tenth of the work's time, within these bounds.
_EXIT_SHARE, _LEAST_EXIT_S, _MOST_EXIT_S = 0.1, 60, 600
_MOST_OF_A_DESKTOP_BYTES = GIB

HANG_ADVICE = (
    "Look at the job's last output. If it still runs, `py-spy dump --pid PID` shows where it "
    "waits. If it is done, end it to free the GPU."
)


class Hang(NamedTuple):
    """A long time after the last work in which memory stayed held, up to the sample `stop`."""

    stop: int
    seconds: float
    held_bytes: float

    def __str__(self) -> str:
        return (
            f"After its last work, the GPU stood still for {format_duration(self.seconds)} while "
            f"{format_size(self.held_bytes)} stayed held. The job hung, or had nothing to do."
        )


def hang_after(series: Series, start: int, stop: int) -> Hang | None:
    """What follows the work in the samples from `start` up to `stop`, if that is a hang."""
    own = series.peak("job_memory_bytes") is not None
    memory = series["job_memory_bytes" if own else "memory_used_bytes"]
    at_work = memory[start:stop][np.isfinite(memory[start:stop])]
    if not len(at_work):
        return None
    used = float(np.median(at_work))
    others = 0 if own else float(np.fmin.reduce(memory[:start], initial=used))
    if used - others < HELD_FROM_BYTES:  # the job was not seen to take its memory
        if used < _MOST_OF_A_DESKTOP_BYTES:
            return None
        others = 0
    freed = np.flatnonzero(memory[stop:] < (used + others) / 2)
    end = series.part(stop, stop + int(freed[0]) if len(freed) else len(series))
    held = _is_idle(end) & np.isfinite(memory[stop : stop + len(end)])
    seconds = end.where(held).seconds
    if seconds < _longest_exit_s(series.part(start, stop)):
        return None
    return Hang(stop + len(end), seconds, float(np.nanmedian(memory[stop : stop + len(end)])))


def idle_end_note(series: Series, start: int, stop: int) -> str | None:
    """On the samples from `stop` on, which the figures leave out."""
    end = series.part(stop, len(series))
    seconds = end.seconds if series.tracing else end.where(_is_idle(end)).seconds
    if seconds < _NOTED_FROM_S:
        return None
    if unknown_end_s(series, stop):
        return (
            f"The last {format_duration(seconds)} are left out. They were not traced, as when a "
            "job is killed."
        )
    note = f"The last {format_duration(seconds)}, with no work on the GPU, are left out."
    is_long = seconds >= _longest_exit_s(series.part(start, stop))
    if is_long and series.peak("memory_used_bytes") is None:
        return f"{note} Without the memory in use, it is unknown whether the job ended or hung."
    return note


def unknown_end_s(series: Series, stop: int) -> float:
    """Of the samples from `stop` on, if neither counters nor traces show that they were idle."""
    end = series.part(stop, len(series))
    if not series.tracing or np.isfinite(end.busy).any():
        return 0
    traces = between(series.tracing, series.time[stop - 1], series.time[-1]).traces
    return end.seconds if sum(trace.traced_s for trace in traces) < end.seconds / 2 else 0


def _is_idle(series: Series) -> NDArray[np.bool_]:
    """Unknown activity is not idle, and nor are copies."""
    return np.fmax(series.busy, series["gpu_util"]) < IDLE_BELOW


def _longest_exit_s(work: Series) -> float:
    return min(max(_EXIT_SHARE * work.seconds, _LEAST_EXIT_S), _MOST_EXIT_S)
