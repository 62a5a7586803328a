"""Which time of each node a history covers: none may count twice, and a gap must be said."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from gpuyard.model.units import format_duration
from gpuyard.usage.history_format import Minute

_GAP_FROM_S = 120  # shorter ones are a restart, or a change of partitions
_ENDED_AFTER_S = 600


@dataclass
class Coverage:
    """Give it each node's files in the order in which they were begun."""

    _devices: dict[str, dict[str, float]] = field(default_factory=dict)  # by node and UUID: until
    _spans: dict[str, tuple[float, float]] = field(default_factory=dict)
    _repeats: set[str] = field(default_factory=set)

    def counted_until(self, node: str) -> dict[str, float]:
        """For each device, the time up to which the files so far have it."""
        return dict(self._devices.get(node, {}))

    def trim(self, node: str, minute: Minute, until: float) -> bool:
        """Cut off what an earlier file has, as a copy or a second recorder's. False if all."""
        if minute.time <= until:
            self._repeats.add(node)
            return False
        minute.seconds = min(minute.seconds, minute.time - until)
        return True

    def add(self, node: str, device: str, first: float, last: float) -> None:
        """Note that this time was counted."""
        devices = self._devices.setdefault(node, {})
        devices[device] = max(last, devices.get(device, 0))
        begins, ends = self._spans.get(node, (first, last))
        self._spans[node] = min(first, begins), max(last, ends)

    def notes(self, covered_s: dict[str, float], until: float) -> Iterator[str]:
        """`covered_s` is each node's time on record, and `until` the end of the time asked for."""
        for node, (first, last) in sorted(self._spans.items()):
            if (gaps_s := last - first - covered_s[node]) >= _GAP_FROM_S:
                yield (
                    f"The record of {node} has gaps of {format_duration(gaps_s)} in all, of "
                    f"{format_duration(last - first)}: `serve` was down, or could not write."
                )
            if until - last >= _ENDED_AFTER_S:
                ended = time.strftime("%F %H:%M", time.localtime(last))
                yield f"The record of {node} ends at {ended}."
            if node in self._repeats:
                yield f"Some time of {node} is in more than one file. It counts once."
