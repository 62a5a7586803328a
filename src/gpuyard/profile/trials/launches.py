"""How fast a job launches its kernels, which counts its work where the GPU's counters do not.

Traffic to memory changes with the SM count, and so does the number of launches: a library chooses
other kernels for fewer SMs. So launches are counted by shape (grid, block and shared memory), and
two runs are compared on the shapes that both have.
"""

import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np

_SLOTS = 4096  # the layout is that of run/library/launches.c
_SLOT = np.dtype([("count", np.uint64), ("last_ns", np.uint64)])
_LEAST_SPAN = 0.4  # of the window: a shape seen for less is a passing one, as in tuning


class LaunchCounter:
    """Follows the counts that the preloaded library keeps. Times are the wall clock's."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._clock_offset = time.time() - time.monotonic()
        self._counts = np.zeros(_SLOTS, np.uint64)
        self._changes: list[np.ndarray] = []
        self.env = {"GPUYARD_LAUNCHES": file.name}

    def unlink(self) -> None:
        """Remove the file's name. The counts can still be read."""
        Path(self._file.name).unlink(missing_ok=True)

    def sample(self) -> None:
        """Note the count of each shape that was launched since the last call, and when."""
        self._file.seek(0)
        slots = np.frombuffer(self._file.read(), _SLOT)
        changed = np.flatnonzero(slots["count"] != self._counts)
        at = slots["last_ns"][changed] / 1e9 + self._clock_offset
        self._changes.append(np.column_stack([changed, at, slots["count"][changed]]))
        self._counts = slots["count"]

    def rates(self, start: float, end: float) -> dict[int, float]:
        """Launches a second, for each shape that was launched throughout this window.

        A rate runs from one launch to another, so it is exact even for a few long steps.
        """
        changes = np.concatenate([np.empty((0, 3)), *self._changes])
        changes = changes[(start <= changes[:, 1]) & (changes[:, 1] <= end)]
        shapes, first = np.unique(changes[:, 0], return_index=True)
        _, last = np.unique(changes[::-1, 0], return_index=True)
        _, seconds, launches = (changes[::-1][last] - changes[first]).T
        return {
            int(shape): float(count / span_s)
            for shape, span_s, count in zip(shapes, seconds, launches, strict=True)
            if span_s > _LEAST_SPAN * (end - start)
        }


@contextmanager
def counting_launches() -> Iterator[LaunchCounter]:
    """A counter for one run. The job needs its `env`, and the library."""
    with tempfile.NamedTemporaryFile(buffering=0, prefix="gpuyard-launches-", delete=False) as file:
        counter = LaunchCounter(file)
        try:
            file.write(bytes(_SLOTS * _SLOT.itemsize))
            yield counter
        finally:
            counter.unlink()
