"""Recording one run: to memory, and to a file as it goes."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack

from msgspec.structs import replace

from gpuyard.driver.node import Node
from gpuyard.metrics.fields import AVERAGED, PEAKED
from gpuyard.metrics.sampler import FOR_VERDICT, Sampler
from gpuyard.model.command import without_secrets
from gpuyard.model.errors import GpuyardError
from gpuyard.model.gpu import Device
from gpuyard.profile.recording.follow import Follower
from gpuyard.profile.recording.output import Output
from gpuyard.profile.recording.records import (
    VERSION,
    VERSION_WITH_TRACES,
    DeviceInfo,
    End,
    Header,
    Point,
    Record,
    SubjectKind,
    Throughput,
    describe,
)
from gpuyard.profile.recording.series import Run, RunBuilder
from gpuyard.profile.verdict import busy_share

_WANTED = FOR_VERDICT | {*AVERAGED, *PEAKED}
_MOST_STILL = 4096


class Recorder:
    """`begin`, `follow`, `end`. After `begin`, a fault goes to `warn` and never harms the job.

    One that is `traced` also takes records from the thread that traces.
    """

    def __init__(
        self,
        node: Node,
        output: Output | None,
        interval_s: float,
        warn: Callable[[str], None],
        traced: bool = False,
    ) -> None:
        self.node, self.traced = node, traced
        self._lock = threading.Lock()
        self._devices: list[DeviceInfo] = []
        self._with_busy: set[str] = set()
        self._still: deque[Point] = deque(maxlen=_MOST_STILL)
        self._output, self._interval_s, self._warn = output, interval_s, warn
        self._cleanup, self._builder = ExitStack(), RunBuilder()

    def __enter__(self) -> "Recorder":
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def begin(
        self, subject: SubjectKind, command: Sequence[str], candidates: Sequence[Device]
    ) -> None:
        """Open the counters, and write the header."""
        self._sampler = self._cleanup.enter_context(Sampler(self.node, self._interval_s, _WANTED))
        self._sampler.settled_sample()
        started = time.time()
        self._clock_offset = started - time.monotonic()
        header = Header(
            version=VERSION_WITH_TRACES if self.traced else VERSION,
            subject=subject,
            host=self.node.host.name,
            simulated=self.node.host.simulated,
            started=started,
            command=without_secrets([os.fsencode(w).decode(errors="replace") for w in command]),
        )
        self._builder.add([header])
        self._devices += map(describe, candidates)
        if self._output:
            self._output.begin(header)
        earlier = {p.pid for d in candidates for p in d.processes or ()} if subject == "job" else ()
        self._follower = Follower({device.uuid for device in candidates}, earlier, started)

    def follow(
        self,
        is_ours: Callable[[int], bool],
        stop: threading.Event,
        goes_on: Callable[[], bool] = lambda: True,
    ) -> None:
        """Record until `stop`, or until `goes_on` says no."""
        try:
            for sample in self._sampler.stream(stop):
                if sample:
                    self.add(self._follower.records(replace(sample, time=self._now()), is_ours))
                if not goes_on():
                    return
        except GpuyardError as error:
            self._warn(f"warning: measuring stopped early: {error}")

    def so_far(self) -> Run:
        """What has been recorded."""
        with self._lock:
            return self._builder.run()

    def add(self, records: Sequence[Record]) -> None:
        """To the run, and to its file."""
        with self._lock:
            self._builder.add(records)
            if self._output:
                self._output.add(records)
            self._devices += [one for one in records if isinstance(one, DeviceInfo)]
            points = [one for one in records if isinstance(one, Point)]
            self._with_busy.update(one.device for one in points if busy_share(one) is not None)
            self._still += (one for one in points if busy_share(one) == 0)

    def device_with(self, uuid: str) -> DeviceInfo | None:
        """By CUDA's UUID, which lacks the `GPU-` or `MIG-`."""
        with self._lock:
            return next((one for one in self._devices if (one.uuid or "").endswith(uuid)), None)

    def still_times(self, uuid: str | None) -> list[tuple[float, float]] | None:
        """The latest samples in which that device ran no kernel. None if it cannot tell."""
        with self._lock:
            labels = {one.device for one in self._devices if one.uuid == uuid}
            if labels.isdisjoint(self._with_busy):
                return None
            return [(p.time - p.seconds, p.time) for p in self._still if p.device in labels]

    def end(
        self, exit_code: int | None, stopped: bool = False, throughput: Throughput | None = None
    ) -> Run:
        """Mark the recording as whole."""
        self.add(
            [End(time=self._now(), exit_code=exit_code, stopped=stopped, throughput=throughput)]
        )
        return self.so_far()

    def _now(self) -> float:
        """The time by a clock that starts as the wall's, and does not jump with it."""
        return time.monotonic() + self._clock_offset
