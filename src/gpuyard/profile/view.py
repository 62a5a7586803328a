"""A report, and a comparison of two, on the terminal."""

import io
import math
import re
import shlex
from collections.abc import Callable, Iterator, Sequence

from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from gpuyard.model.units import MIB, format_duration, format_percent, format_size, format_watts
from gpuyard.profile.analysis import DeviceReport, Report
from gpuyard.profile.comparison import Comparison, kernels_ran
from gpuyard.profile.lines.findings import WAITS_FOR, place_of
from gpuyard.profile.lines.stalls import Kernel
from gpuyard.profile.recording.records import Throughput, Trial
from gpuyard.profile.verdict import VERDICT_STYLES
from gpuyard.ui.terminal import plain

FIGURES: dict[str, Callable[[DeviceReport], str]] = {
    "GPU-Util": lambda device: "-" if ":" in device.device else format_percent(device.gpu_util),
    "SM active": lambda device: format_percent(device.sm_active),
    "tensor": lambda device: format_percent(device.tensor_active),
    "DRAM": lambda device: format_percent(device.dram_active),
    "GPU power": lambda device: format_watts(device.power_w),
    "peak memory": lambda device: (
        "?" if device.peak_memory_bytes is None else format_size(device.peak_memory_bytes)
    ),
}
RATE_FROM = {
    "rate": "its own figure",
    "metrics": "its metrics",
    "run-time": "run time",
    "counters": "the GPU's counters",
}
_MOST_ROWS, _LEAST_SHOWN = 6, 0.02
_WIDEST_NAME, _WIDEST_BESIDE, _WIDEST_FUNCTION = 56, 40, 24
FITS = {True: "fits", False: "too small", None: "?"}


def title(report: Report, name: str | None = None) -> str:
    """What ran, where, and how it ended. `name` stands in for the command."""
    what = name or shlex.join(report.command) or "Recording"
    where = f" on {report.host}" if report.host else ""
    ended = f", exit {report.exit_code}" if report.exit_code is not None else ""
    ended = ", then ended by gpuyard" if report.stopped else ended
    took = f": {format_duration(report.wall_s)}{ended}" if report.wall_s is not None else ""
    return plain(f"{what}{where}{' (simulated)' if report.simulated else ''}{took}")


def device_title(device: DeviceReport) -> str:
    """`GPU 0 (NVIDIA H200)`, `MIG 0:3 (1g.18gb)`."""
    kind = "MIG " if ":" in device.device else "GPU "
    if device.device.startswith(("GPU", "MIG")):  # a UUID says it itself
        kind = ""
    return plain(f"{kind}{device.device}{f' ({device.name})' if device.name else ''}")


def measured_over(device: DeviceReport) -> str:
    """The span that the figures cover."""
    left_out = (
        f", after {format_duration(device.startup_s)} of start-up" if device.startup_s else ""
    )
    return f"over {format_duration(device.seconds)}{left_out}"


def report_parts(report: Report) -> Iterator[RenderableType]:
    """Each device's cause and gain, its stalls, figures and advice, and its slice."""
    yield Text(title(report), style="bold")
    if report.lacks_lines:
        yield _labelled(("Note", report.notes))
    for device in report.devices:
        yield ""
        yield Text.assemble(
            f"{device_title(device)}: ",
            (device.verdict, f"bold {VERDICT_STYLES[device.verdict]}"),
            f", {measured_over(device)}",
        )
        if device.lead:
            yield Padding(Text(plain(device.lead), style="bold"), (0, 0, 0, 2), expand=False)
        for table in (_stalls(device), _kernels(device)):
            if table.row_count:
                yield Padding(table, (1, 0, 0, 2), expand=False)
        figures = Table.grid(padding=(0, 3))
        figures.add_row(*FIGURES, style="dim")
        figures.add_row(*(value(device) for value in FIGURES.values()))
        yield Padding(figures, (1, 0, 0, 2), expand=False)
        yield _labelled(("Why", device.evidence), ("Try", device.advice), ("Note", device.notes))
        if report.trials:
            yield from ("", Padding(_trials(report), (0, 0, 0, 2), expand=False))
        if device.slices:
            yield from ("", Text(plain(device.recommendation or ""), style="bold"))
        if soft := soft_advice(device):
            yield Text(soft)
    if report.throughput:
        yield from ("", throughput_text(report.throughput))
    if report.notes and not report.lacks_lines:
        yield from ("", _labelled(("Note", report.notes)))


def report_text(report: Report) -> str:
    """As a file would have it."""
    out = Console(
        file=(text := io.StringIO()),
        width=100,
        force_jupyter=False,
        color_system=None,
        markup=False,
        emoji=False,
    )
    for part in report_parts(report):
        out.print(part, highlight=False)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def short_name(kernel: Kernel) -> str:
    """Without namespaces, which most of a template's name is."""
    name = re.sub(r"(?:\w+|\(anonymous namespace\))::", "", kernel.name)
    return _cut(name, _WIDEST_NAME)


def soft_advice(device: DeviceReport) -> str | None:
    """How to run the job on a soft slice, where its size is known."""
    if not (device.soft_sms and device.memory_need_bytes):
        return None
    memory = f"{math.ceil(device.memory_need_bytes / MIB)}M"
    return f"As a soft slice: gpuyard run --soft --sms {device.soft_sms} --mem {memory} -- …"


def throughput_text(throughput: Throughput) -> str:
    """The job's own figure."""
    latency = f"; mean latency {1000 * throughput.latency_s:.3g} ms" if throughput.latency_s else ""
    return f"Throughput: {throughput.rate:.4g}, by {RATE_FROM[throughput.rate_from]}{latency}."


def measured_by(trial: Trial) -> str:
    """Where its slowdown comes from."""
    by_launches = trial.rate_from == "counters" and trial.by_launches
    return "its launches" if by_launches else RATE_FROM[trial.rate_from]


def _trials(report: Report) -> Table:
    table = Table(box=None, pad_edge=False)
    for heading in ("Tried SMs", "Memory", "Slowdown", "Interval", "Runs"):
        table.add_column(heading, justify="right")
    table.add_column("By")
    for trial in report.trials:
        figures = (f"{trial.slowdown:.2f}×", f"{trial.low:.2f}–{trial.high:.2f}", str(trial.runs))
        table.add_row(str(trial.sms), format_size(trial.memory_bytes), *figures, measured_by(trial))
    return table


def comparison_parts(names: Sequence[str], comparison: Comparison) -> Iterator[RenderableType]:
    """Two runs side by side, then what changed."""
    reports = (comparison.before, comparison.after)
    table = Table("", box=None, pad_edge=False)
    devices = [device for report in reports for device in report.devices]
    for name, report in zip(names, reports, strict=True):
        yield Text(f"{plain(name)}: {title(report)}")
        for device in report.devices:
            heading = f"{plain(name)}\nGPU {plain(device.device)}"
            table.add_column(heading, justify="right", overflow="fold")
    table.add_row("verdict", *(Text(d.verdict, style=VERDICT_STYLES[d.verdict]) for d in devices))
    if any(device.traced_busy is not None for device in devices):
        table.add_row("kernels ran", *(format_percent(kernels_ran(one)) for one in devices))
    for figure, value in FIGURES.items():
        table.add_row(figure, *map(value, devices))
    table.add_row("steady time", *(format_duration(device.seconds) for device in devices))
    table.add_row("slice", *(plain(device.recommended or "-") for device in devices))
    yield Padding(table, (1, 0), expand=False)
    if comparison.stalls:
        yield Padding(_changes(names, comparison), (0, 0, 1, 0), expand=False)
    yield from map(plain, comparison.conclusion)
    notes = [f"{name}: {n}" for name, r in zip(names, reports, strict=True) for n in r.notes]
    if notes:
        yield _labelled(("Note", notes))


def _labelled(*groups: tuple[str, Sequence[str]]) -> Table:
    table = Table.grid(padding=(0, 1))
    for label, lines in groups:
        for position, line in enumerate(lines):
            table.add_row(Text("" if position else f"  {label}:", style="bold"), plain(line))
    return table


def _cut(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width - 1]}…"


def _end_of(name: str, width: int) -> str:
    return name if len(name) <= width else f"…{name[1 - width :]}"


def _with_source(place: str, source: str, call: str | None = None) -> Group:
    beneath = ((source, "cyan"), (call and f"calls {_end_of(call, _WIDEST_NAME)}", "dim"))
    rows = (Text(plain(text), style) for text, style in beneath if text)
    return Group(Text(plain(place)), *(Padding(row, (0, 0, 0, 2)) for row in rows))


def _stalls(device: DeviceReport) -> Table:
    table = Table(box=None, pad_edge=False)
    for heading in ("Idle", "Gain"):
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("The GPU waits at", overflow="fold")
    for stall in [one for one in device.stalls if one.idle_share >= _LEAST_SHOWN][:_MOST_ROWS]:
        is_long = len(stall.function) > _WIDEST_FUNCTION
        function = stall.function.rpartition(".")[2] if is_long else stall.function
        place = f"{place_of(stall)} in {function}, for {WAITS_FOR[stall.cause]}"
        where = _with_source(place, _cut(stall.source, 2 * _WIDEST_NAME), stall.call)
        table.add_row(format_percent(stall.idle_share), f"{stall.gain:.2f}×", where)
    return table


def _kernels(device: DeviceReport) -> Table:
    """Where the lines do not explain the job."""
    table = Table(box=None, pad_edge=False)
    for heading in ("Time", "Blocks"):
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column(f"Kernel, on {device.sm_count or '?'} SMs", overflow="fold")
    is_explained = device.stalls and device.stalls[0].cause != "launches"
    if device.verdict not in ("starved", "transfer-bound") or not is_explained:
        for kernel in [k for k in device.kernels if k.time_share >= _LEAST_SHOWN][:_MOST_ROWS]:
            share = format_percent(kernel.time_share)
            table.add_row(share, f"{kernel.blocks:,}", plain(short_name(kernel)))
    return table


def _changes(names: Sequence[str], comparison: Comparison) -> Table:
    table = Table(box=None, pad_edge=False)
    table.add_column("The GPU waits at", overflow="fold")
    for name in names:
        table.add_column(plain(name), justify="right", overflow="fold")
    table.add_column("")
    for one in comparison.stalls:
        where = _with_source(one.place, _cut(one.source, _WIDEST_BESIDE))
        shares = (format_percent(share) if share else "-" for share in (one.before, one.after))
        table.add_row(where, *shares, one.change)
    return table
