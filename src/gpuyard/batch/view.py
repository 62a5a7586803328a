"""How a batch has ended, on the terminal and as JSON."""

import signal
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from gpuyard.batch.count import Choice
from gpuyard.batch.lines import Line
from gpuyard.batch.record import Result, log_tail
from gpuyard.model.cpus import format_cpus
from gpuyard.model.units import counted, format_duration
from gpuyard.ui.terminal import plain

_MOST_READ = 1000
_MOST_SHOWN, _LAST_LINES, _WIDEST = 10, 5, 200


class Summary(NamedTuple):
    """`results` and the successes from `earlier` are by line number, and `choices` by device."""

    lines: Sequence[Line]
    results: Mapping[int, Result]
    earlier: Mapping[int, Result]
    choices: Mapping[str, Choice]
    folder: Path
    seconds: float
    simulated: bool

    @property
    def failed(self) -> list[Result]:
        """In the file's order."""
        return [one for _, one in sorted(self.results.items()) if one.exit_code]

    @property
    def not_ended(self) -> int:
        """Those that were cut short, or never started."""
        return len(self.lines) - len(self.results) - len(self.earlier)


def summary_lines(summary: Summary) -> Iterator[str]:
    """The failures with their last lines, and then the counts."""
    failed, shown = summary.failed, dict[tuple[int, tuple[str, ...]], list[Result]]()
    for result in failed[:_MOST_READ]:
        last = _last_lines(summary.folder / result.log)
        shown.setdefault((result.exit_code, last), []).append(result)
    groups = list(shown.items())[:_MOST_SHOWN]
    for (code, last), (first, *alike) in groups:
        starts = f", in its start {first.starts}" if first.starts > 1 else ""
        yield f"Line {first.line} failed with exit code {code}{_signal_name(code)}{starts}:"
        yield f"  $ {plain(first.command[:_WIDEST])}"
        yield from (f"  | {line}" for line in last)
        yield f"  {plain(str(summary.folder / first.log))}"
        if alike:
            yield f"  The same for lines {format_cpus([one.line for one in alike])}."
        yield ""
    if more := len(failed) - sum(len(results) for _, results in groups):
        yield f"{more} more failed. The record in {plain(str(summary.folder))} has them all."
    chosen = [one for one in summary.choices.values() if one.topic not in ("unknown", "asked")]
    if chosen:
        yield f"The last choice was {chosen[-1].jobs} at once on a device, since {chosen[-1].why}."
    succeeded = len(summary.results) - len(failed) + len(summary.earlier)
    before = f" ({len(summary.earlier)} of them before)" if summary.earlier else ""
    counts = {"failed": len(failed), "did not end": summary.not_ended}
    rest = "".join(f", {count} {what}" for what, count in counts.items() if count)
    took = f"{format_duration(summary.seconds)}{' (simulated)' * summary.simulated}"
    yield f"{succeeded} of {counted(len(summary.lines), 'run')} succeeded{before}{rest}, in {took}."
    if failed or summary.not_ended:
        yield "--resume runs those that have not succeeded."


def _last_lines(log: Path) -> tuple[str, ...]:
    """A progress bar rewrites its line, of which only the last state counts."""
    every = (line.rstrip().rpartition("\r")[2] for line in log_tail(log).split("\n"))
    last = [line for line in every if line.strip()][-_LAST_LINES:]
    return tuple(plain(line[:_WIDEST].expandtabs()) for line in last)


def _signal_name(code: int) -> str:
    return f" ({signal.Signals(code - 128).name})" if code - 128 in list(signal.Signals) else ""


def summary_json(summary: Summary) -> dict[str, Any]:
    """Every line of the file. One that has not ended has no exit code."""
    runs = []
    for line in summary.lines:
        result = summary.results.get(line.number) or summary.earlier.get(line.number)
        runs.append(
            {
                "line": line.number,
                "command": line.command,
                "exit_code": result and result.exit_code,
                "device": result and result.device,
                "seconds": result and result.seconds,
                "log": result and str(summary.folder.absolute() / result.log),
                "starts": result and result.starts,
                "skipped": line.number in summary.earlier,
            }
        )
    devices = [
        {"device": label, "jobs": choice.jobs, "why": choice.why}
        for label, choice in sorted(summary.choices.items())
    ]
    seconds = round(summary.seconds, 3)
    return {"simulated": summary.simulated, "seconds": seconds, "devices": devices, "runs": runs}
