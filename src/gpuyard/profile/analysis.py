"""From a run's samples to its report."""

from collections.abc import Sequence
from functools import cache
from itertools import groupby

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from gpuyard.model.command import without_secrets
from gpuyard.model.reading import Reading
from gpuyard.model.units import format_duration, format_percent, format_size
from gpuyard.profile import slice_fit
from gpuyard.profile.advice import TRY_LINES, diagnose
from gpuyard.profile.idle_end import HANG_ADVICE, hang_after, idle_end_note, unknown_end_s
from gpuyard.profile.lines.findings import (
    after_compiling,
    counts_others_work,
    diagnose_by_traces,
    traced_busy,
    traced_changes,
    traced_steady_span,
    with_stalls,
)
from gpuyard.profile.lines.stalls import (
    Kernel,
    Stall,
    between,
    by_cause,
    idle_shares,
    kernels_of,
    stalls_of,
)
from gpuyard.profile.pauses import diagnose_run
from gpuyard.profile.phases import (
    Phase,
    phase_of,
    phases_of,
    steady_part,
    steady_span,
    stretches_of,
)
from gpuyard.profile.recording.log_notes import NO_INDEX
from gpuyard.profile.recording.log_times import DATED_FROM
from gpuyard.profile.recording.records import Throughput, Trial
from gpuyard.profile.recording.series import Run, Series
from gpuyard.profile.recording.traces import Tracing
from gpuyard.profile.verdict import Verdict, busy_share, verdict_of

_TOO_BRIEF_S = 1.5
_FEWEST_LOG_ROWS = 10  # each is a glance, where a recording's sample covers all of its time
_DISAGREE = 0.15
_STANDS_OUT = 0.05  # of SM activity
_MEASURE_LONGER = "Measure for longer."
_COPIES = "For a sweep of such runs, `gpuyard batch` puts several on one GPU at once."


class DeviceReport(Struct, frozen=True, kw_only=True):
    """One device over a run's steady part, which lasted `seconds` after `startup_s`.

    `soft_sms` are the fewest SMs that serve on a soft slice. `stalls` and `kernels` are those
    of `profile --lines`; it `has_lines` if the stack was sampled too. Where the verdict is by the
    job's own kernels, `traced_busy` is the share of the time in which they ran.
    """

    device: str
    name: str | None
    seconds: float
    startup_s: float
    gpu_util: float | None
    gr_active: float | None
    sm_active: float | None
    tensor_active: float | None
    dram_active: float | None
    power_w: float | None
    peak_memory_bytes: int | None
    memory_need_bytes: int | None
    verdict: Verdict
    lead: str
    evidence: tuple[str, ...]
    advice: tuple[str, ...]
    notes: tuple[str, ...]
    phases: tuple[Phase, ...]
    slices: tuple[slice_fit.SliceFit, ...] = ()
    recommended: str | None = None
    recommendation: str | None = None
    soft_sms: int | None = None
    sm_count: int | None = None
    traced_busy: float | None = None
    has_lines: bool = False
    stalls: tuple[Stall, ...] = ()
    kernels: tuple[Kernel, ...] = ()


class Report(Struct, frozen=True, kw_only=True):
    """A run. `attributed` says that the job's own processes were seen on these devices.

    It `lacks_lines` if they were asked for, and `notes` say why there are none.
    """

    simulated: bool
    host: str | None
    command: tuple[str, ...]
    exit_code: int | None
    wall_s: float | None
    attributed: bool
    notes: tuple[str, ...]
    devices: tuple[DeviceReport, ...]
    stopped: bool = False
    throughput: Throughput | None = None
    trials: tuple[Trial, ...] = ()
    lacks_lines: bool = False

    def __str__(self) -> str:
        from gpuyard.profile.view import report_text

        return report_text(self)

    def _repr_html_(self) -> str:
        """A notebook draws this."""
        from gpuyard.profile.page import report_fragment

        return report_fragment(self)


def devices_used(run: Run) -> tuple[Series, ...]:
    """The job's devices; if its processes were never seen, the visible ones that did anything."""
    if run.header.subject not in ("job", "process"):
        return run.series
    ours = tuple(series for series in run.series if series.peak("job_processes") or series.tracing)
    stirred = (
        series for series in run.series if verdict_of(steady_part(series).summary()) != "idle"
    )
    held = (series for series in run.series if series.peak("memory_used_bytes"))
    return ours or tuple(stirred) or tuple(held) or run.series


def analyse(
    run: Run, max_slowdown: float = 1.2, memory_bytes: int | None = None, with_phases: bool = True
) -> Report:
    """Judge each device of the run, and size a slice. `memory_bytes` replaces the measured peak.

    Finding the phases takes half of the time.
    """
    header, used = run.header, devices_used(run)
    is_job = header.subject in ("job", "process")
    attributed = any(series.peak("job_processes") or series.tracing for series in used)
    several = is_job and len(used) > 1
    devices = []
    has_startup = header.subject in ("job", "log")
    for series in used:
        start, stop = 0, len(series)
        if has_startup:
            start, stop = traced_steady_span(series) or steady_span(series)
            start = after_compiling(series, start, stop)
        steady = series.part(start, stop)
        if header.subject == "log":
            device = _judge_log(series, start, stop)
        else:
            device = _judge(series, steady, series.part(0, start).seconds, is_job)
        if header.subject == "job":
            succeeded = bool(run.end and run.end.exit_code == 0)
            device = _with_end_of_job(device, series, start, stop, succeeded)
        if with_phases:
            device = replace(device, phases=_phases(device, series, start, stop))
        if not several and (device.verdict != "idle" or run.trials):
            need = memory_bytes or (run.end.memory_need_bytes if run.end else None)
            device = _sized(device, steady, max_slowdown, need, run.trials)
            if is_job and _copies_would_pay(device, steady):
                device = replace(device, advice=(*device.advice, _COPIES))
        devices.append(device)
    lacks_lines = bool(is_job and run.notes) and not any(one.has_lines for one in devices)
    if lacks_lines or any(series.tracing for series in used):
        devices = [
            replace(one, advice=tuple(line for line in one.advice if line != TRY_LINES))
            for one in devices
        ]
    notes = _run_notes(run, attributed, devices)
    if several and any(device.verdict != "idle" for device in devices):
        notes.append(_several_gpus(devices))
    return Report(
        simulated=header.simulated,
        host=header.host,
        command=without_secrets(header.command),
        exit_code=run.end.exit_code if run.end else None,
        wall_s=_wall_s(run),
        attributed=attributed,
        notes=tuple(notes),
        devices=tuple(devices),
        stopped=bool(run.end and run.end.stopped),
        throughput=run.end.throughput if run.end else None,
        trials=run.trials,
        lacks_lines=lacks_lines,
    )


def _phases(device: DeviceReport, series: Series, start: int, stop: int) -> tuple[Phase, ...]:
    """They are judged as the whole was: by the counters, or by the job's own kernels."""
    if device.traced_busy is None:
        return phases_of(series)
    stretches = stretches_of(series, (start, stop, *traced_changes(series)))

    @cache
    def judged(start: int, stop: int) -> DeviceReport:
        return _judge(series, series.part(start, stop), 0, is_job=True)

    phases = []
    for verdict, alike in groupby(stretches, key=lambda stretch: judged(*stretch).verdict):
        edges = [edge for stretch in alike for edge in stretch]
        phase, busy = phase_of(series, edges[0], edges[-1]), judged(edges[0], edges[-1]).traced_busy
        phases.append(replace(phase, verdict=verdict, traced_busy=busy))
    return tuple(phases)


def _wall_s(run: Run) -> float | None:
    """Unknown where the clock was set back during the run."""
    if run.end and run.header.started and run.end.time >= run.header.started:
        return round(run.end.time - run.header.started, 2)
    return None


def _judge_log(series: Series, start: int, stop: int) -> DeviceReport:
    """A hang counts in the figures and in the verdict, since the job was still there."""
    hang = hang_after(series, start, stop)
    stop = hang.stop if hang else stop
    steady = series.part(start, stop)
    device = _judge(series, steady, series.part(0, start).seconds, is_job=False)
    if hang:
        whole = diagnose(steady.summary())
        device = replace(device, verdict=whole.verdict, evidence=whole.evidence, notes=whole.notes)
        device = replace(device, lead=str(hang), advice=(HANG_ADVICE,))
    elif len(steady) < _FEWEST_LOG_ROWS and device.verdict != "idle":
        rows = f"{len(steady)} row{'s' * (len(steady) > 1)}"
        note = f"This rests on only {rows}, too few to judge a job by. Log for longer, or faster."
        others = (one for one in device.notes if not one.endswith(_MEASURE_LONGER))
        device = replace(device, lead="", notes=(*others, note))
    return _with_idle_end(device, series, start, stop)


def _with_idle_end(device: DeviceReport, series: Series, start: int, stop: int) -> DeviceReport:
    left_out = idle_end_note(series, start, stop)
    return replace(device, notes=(*device.notes, left_out)) if left_out else device


def _with_end_of_job(
    device: DeviceReport, series: Series, start: int, stop: int, succeeded: bool
) -> DeviceReport:
    """The figures stay those of the work, since slices are sized by them."""
    if not succeeded and device.seconds < min(_TOO_BRIEF_S, unknown_end_s(series, stop)):
        lead = "Too little of the job was traced to judge it by."
        device = replace(device, verdict="unknown", lead=lead, evidence=(), advice=(), notes=())
        device = replace(device, traced_busy=None)
    if not succeeded and (hang := hang_after(series, start, stop)):
        lead = f"{hang} {'Before that: ' * bool(device.lead)}{device.lead}".rstrip()
        device = replace(device, lead=lead, advice=(HANG_ADVICE, *device.advice))
    return _with_idle_end(device, series, start, stop)


def _judge(series: Series, steady: Series, startup_s: float, is_job: bool) -> DeviceReport:
    reading = steady.summary()
    diagnosis, tracing = diagnose_run(steady, reading), Tracing((), {}, {})
    shared = np.count_nonzero(steady["other_processes"]) / len(steady) if is_job else 0
    own, own_busy = reading, None
    if series.tracing:
        tracing = between(series.tracing, steady.time[0] - steady["seconds"][0], steady.time[-1])
        if shared and counts_others_work(reading, tracing):
            own = Reading(
                memory_used_bytes=reading.memory_used_bytes,
                memory_total_bytes=reading.memory_total_bytes,
                clock_reasons=reading.clock_reasons,
            )
    shares = idle_shares(tracing, busy := busy_share(own))
    stalls, causes = stalls_of(shares), by_cause(shares)
    if series.tracing:
        if own.sm_active is None or own.suspect:
            job_bytes = steady.peak("job_memory_bytes")
            if found := diagnose_by_traces(own, tracing, causes, job_bytes):
                diagnosis, own_busy = found, round(traced_busy(tracing, causes, own.gpu_util), 4)
        diagnosis = with_stalls(
            diagnosis, stalls, causes, tracing, busy is not None, steady.seconds
        )
    notes = list(diagnosis.notes)
    if shared:
        notes.append(
            f"Another job shared this device for {format_percent(shared)} of the run. The "
            "counters cover both, so the activity here may be too high."
        )
    if steady.seconds < _TOO_BRIEF_S and diagnosis.verdict != "idle":
        notes.append(f"This rests on only {format_duration(steady.seconds)}. {_MEASURE_LONGER}")
    peak = slice_fit.peak_memory(series)
    return DeviceReport(
        device=series.info.device,
        name=series.info.name,
        seconds=round(steady.seconds, 2),
        startup_s=round(startup_s, 2),
        gpu_util=reading.gpu_util,
        gr_active=reading.gr_active,
        sm_active=reading.sm_active,
        tensor_active=reading.tensor_active,
        dram_active=reading.dram_active,
        power_w=reading.power_w,
        peak_memory_bytes=None if peak is None else round(peak),
        memory_need_bytes=None,
        verdict=diagnosis.verdict,
        lead=diagnosis.lead,
        evidence=diagnosis.evidence,
        advice=diagnosis.advice,
        notes=tuple(notes),
        phases=(),
        sm_count=series.info.sm_count,
        traced_busy=own_busy,
        has_lines=bool(shares),
        stalls=stalls,
        kernels=kernels_of(tracing),
    )


def _sized(
    device: DeviceReport,
    steady: Series,
    max_slowdown: float,
    memory_bytes: int | None,
    trials: Sequence[Trial],
) -> DeviceReport:
    need, peak, notes = memory_bytes, device.peak_memory_bytes, device.notes
    if need is None and peak and slice_fit.reserves_memory(steady):
        notes += (
            f"It holds {format_size(peak)} throughout, as vLLM, JAX and TensorFlow reserve "
            "memory whether they need it or not. Its need is unknown: give it with --mem, or "
            "find it with `gpuyard try`.",
        )
    elif need is None and peak:
        need = round(peak * slice_fit.PEAK_HEADROOM)
    device = replace(
        device,
        memory_need_bytes=need,
        notes=notes,
        soft_sms=slice_fit.fewest_sms(steady, max_slowdown, trials),
    )
    fits = slice_fit.slice_fits(steady, need, max_slowdown, trials)
    if not fits:
        return device
    profile, sentence = slice_fit.recommend(fits, steady.info, need, max_slowdown)
    return replace(device, slices=fits, recommended=profile, recommendation=sentence)


def _copies_would_pay(device: DeviceReport, steady: Series) -> bool:
    need, whole = device.memory_need_bytes, steady.info.memory_bytes
    two_fit = need is not None and whole is not None and 2 * need <= whole
    return two_fit and device.verdict in ("starved", "narrow", "latency-bound")


def _run_notes(run: Run, attributed: bool, devices: Sequence[DeviceReport]) -> list[str]:
    notes = list(run.notes)
    if run.end is None and run.header.subject not in ("log", "node"):
        notes.append("The recording was cut short. This covers what it has.")
    if not devices:
        notes.append("There are no samples: it ended before the counters were first read.")
    elif run.header.subject in ("job", "process") and not attributed:
        notes.append(
            "Attribution is uncertain: none of the job's process ids showed on a GPU, as when "
            "it runs in a container or uses none. These are the visible devices, and their "
            "activity may be another job's."
        )
    elif run.header.subject == "log" and run.series[0].time[0] < DATED_FROM:
        notes.append("The log has no readable times, so each row counts as one second.")
    if doubted := [trial for trial in run.trials if _counters_disagree(trial)]:
        figures = ", ".join(
            f"{t.by_launches or t.by_counters:.2f}× on {t.sms} SMs" for t in doubted
        )
        notes.append(f"The counters disagree with the job's own rate: they give {figures}.")
    if split := [str(trial.sms) for trial in run.trials if _counters_are_split(trial)]:
        notes.append(
            f"The counters disagree with each other on {', '.join(split)} SMs, so the slowdown "
            "there is a guess. Give --rate or --metrics."
        )
    if any(device.device.startswith(NO_INDEX) for device in devices):
        notes.append("The log has no index column, so its rows count as one GPU.")
    return notes


def _counters_disagree(trial: Trial) -> bool:
    counted = trial.by_launches or trial.by_counters
    return counted is not None and abs(counted / trial.slowdown - 1) > _DISAGREE


def _counters_are_split(trial: Trial) -> bool:
    """`try` gives no figure then, but a recording may hold one."""
    by_counters = trial.rate_from == "counters" and not trial.by_launches
    return by_counters and (trial.counters_apart or 0) > _DISAGREE


def _several_gpus(devices: Sequence[DeviceReport]) -> str:
    note = (
        f"The job uses {len(devices)} devices, so it gets no slice advice. A GPU that waits in "
        "NCCL spins on a few SMs and looks narrow."
    )
    ranked = sorted((d.sm_active, d.device) for d in devices if d.sm_active is not None)
    if len(ranked) < 2:
        return note
    (runner_up, _), (most, laggard) = ranked[-2:]
    if most - runner_up < _STANDS_OUT:
        return f"{note} No single GPU lags."
    return (
        f"{note} GPU {laggard} lags: it works the most (SM activity {format_percent(most)}, the "
        f"next {format_percent(runner_up)}), so the others wait for it."
    )
