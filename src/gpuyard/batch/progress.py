"""What a batch says while it runs: its choices, and how far it is."""

import math
import shutil
import statistics
import sys
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from gpuyard.batch.count import Choice
from gpuyard.batch.record import Result
from gpuyard.batch.repeats import MOST_STARTS, Attempt, Cause, Ending
from gpuyard.batch.room import Room
from gpuyard.batch.worker import Worker
from gpuyard.model.lease import Waiter
from gpuyard.model.units import counted, format_duration, format_size
from gpuyard.ui.terminal import say

_DRAW_EVERY_S, _LOG_EVERY_S = 0.2, 10.0
_RECENT = 32
_OVERDUE = 1.1  # times their age, for runs that are older than the usual ones became
_MOST_OF_A_KIND = 10
_CLEAR_LINE = "\r\x1b[K"


class Progress:
    """On a terminal one line is kept up to date. A log gets a line now and then."""

    def __init__(self, to_run: int, skipped: int, folder: Path) -> None:
        self._to_run, self._skipped, self._folder = to_run, skipped, folder
        self._ended = self._failed = self._repeated = self._logged = 0
        self._durations_s: deque[float] = deque(maxlen=_RECENT)
        self._is_live, self._is_drawn = sys.stderr.isatty(), False
        self._due = 0.0 if self._is_live else time.monotonic() + _LOG_EVERY_S
        self._said: set[object] = set()

    def tell(self, message: str) -> None:
        """Above the line that is kept up to date. A warning is given once."""
        if not message.startswith("warning") or self._is_new(message):
            self.clear()
            say(message)

    def clear(self) -> None:
        """Take that line away."""
        if self._is_drawn:
            self._is_drawn = False
            self._draw("")

    def begin(self, may_share: bool, background: bool) -> None:
        """Before the first run."""
        skipped = f", after the {self._skipped} that succeeded before" if self._skipped else ""
        self.tell(f"{counted(self._to_run, 'run')}{skipped}. The logs go to {self._folder}.")
        if may_share or background:
            self.tell(
                "A run that fails for lack of memory, or by a neighbour's GPU fault, is started "
                f"again with more room, {MOST_STARTS - 1} times at most."
            )

    def leased(self, worker: Worker, simulated: bool) -> None:
        """It has another device."""
        device = f"{'simulated ' * simulated}device {worker.device.label} ({worker.device.name})"
        self._said.discard(("gives way", worker.device.label))
        if not worker.grant.background:
            self.tell(f"Running on {device}.")
            return
        size = format_size(worker.leased.memory_bytes)
        turns = "" if worker.grant.soft else " There is no MPS there, so its runs take turns."
        self.tell(f"Running on {size} of {device}, in the background.{turns}")

    def chose(self, worker: Worker, choice: Choice, room: Room) -> None:
        """A run has been started by this choice. Like devices mostly choose alike."""
        if choice.topic == "unknown" or not self._is_new((worker.device.name, choice.jobs)):
            return
        how = "one run at a time"
        if choice.jobs > 1:
            sms = f" and {room.sm_percent}% of the SMs" if room.sm_percent else ""
            how = f"up to {choice.jobs} runs at once, with {format_size(room.memory_bytes)}{sms}"
        self.tell(f"Device {worker.device.label}: {how}, since {choice.why}.")

    def gives_way(self, worker: Worker, waiter: Waiter) -> None:
        """It starts no run there while that one waits."""
        if self._is_new(("gives way", worker.device.label)):
            self.tell(f"Device {worker.device.label} goes to {waiter} once its runs have ended.")

    def repeats(self, again: Attempt, cause: Cause, ending: Ending) -> None:
        """A run is to start again."""
        self._repeated += 1
        what = _what_happened(cause, ending)
        how = f"with {format_size(again.room_bytes)}" if cause == "memory" else "alone"
        if self._repeated <= _MOST_OF_A_KIND:
            self.tell(f"Line {again.line.number} {what}. It will start again {how}.")

    def doubts(self, line: int, cause: Cause, ending: Ending) -> None:
        """A run counts as a success, and no other start could have more."""
        what = _what_happened(cause, ending)
        self.tell(f"warning: line {line} exited with 0, but {what}. Look at its log.")

    def ended(self, result: Result, log: Path) -> None:
        """For good."""
        self._ended += 1
        if not result.exit_code:
            self._durations_s.append(result.seconds)
        self._failed += bool(result.exit_code)
        if result.exit_code and self._failed <= _MOST_OF_A_KIND:
            where = self._folder / log.name
            self.tell(f"Line {result.line} has failed on device {result.device}: {where}")

    def stops(self, running: int, grace_s: float) -> None:
        """After Ctrl-C."""
        grace = format_duration(grace_s)
        self.tell(f"Ending {counted(running, 'run')}: SIGTERM now, and SIGKILL in {grace}.")

    def show(self, workers: Sequence[Worker], waiting: int) -> None:
        """If it is time to."""
        if (now := time.monotonic()) < self._due:
            return
        ages_s = [now - run.began for worker in workers for run in worker.runs.values()]
        parts = [f"{self._ended} of {self._to_run} ended"]
        parts += [f"{self._failed} failed"] * bool(self._failed) + [f"{len(ages_s)} running"]
        left_s = time_left_s(self._durations_s, ages_s, waiting)
        parts.append("time left unknown" if left_s is None else f"{format_duration(left_s)} left")
        if self._is_live:
            self._due, self._is_drawn = now + _DRAW_EVERY_S, True
            self._draw(", ".join(parts)[: shutil.get_terminal_size().columns - 1])
        elif self._ended > self._logged and ages_s:
            self._due, self._logged = now + _LOG_EVERY_S, self._ended
            say(", ".join(parts))

    def _is_new(self, topic: object) -> bool:
        is_new = topic not in self._said
        self._said.add(topic)
        return is_new

    def _draw(self, line: str) -> None:
        with suppress(OSError):
            print(_CLEAR_LINE + line, end="", file=sys.stderr, flush=True)


def _what_happened(cause: Cause, ending: Ending) -> str:
    return {
        "memory": f"ran out of memory with {format_size(ending.cap_bytes)}",
        "host memory": "was killed as the host ran out of memory",
        "fault": "met a GPU fault, which may be a neighbour's",
        "device": "failed as its GPU did",
        "limit": "was ended by a limit of the policy's that it shared with other runs",
    }[cause]


def time_left_s(
    durations_s: Sequence[float], ages_s: Sequence[float], waiting: int
) -> float | None:
    """If each run takes as long as the latest did, and as many go on at once as now."""
    if not (durations_s and ages_s):
        return None
    typical_s = max(statistics.fmean(durations_s), _OVERDUE * statistics.median(ages_s))
    ends_s = sorted(max(0, typical_s - age_s) for age_s in ages_s)
    if not waiting:
        return ends_s[-1]
    rounds = math.ceil(waiting / len(ends_s))
    return max(ends_s[-1], ends_s[(waiting - 1) % len(ends_s)] + rounds * typical_s)
