"""dcgm-exporter's own metrics: recent Xids and clock events, and which GPUs are NVLink peers."""

import time
from collections import Counter, deque
from collections.abc import Iterable, Mapping

from gpuyard.metrics.sampler import Sample
from gpuyard.model.health import Xid

LabelledCounts = list[tuple[dict[str, str], int]]  # each one's own labels, and its value

_CLOCK_EVENTS = (  # by bit
    *("gpu_idle", "clocks_setting", "power_cap", "hw_slowdown", "sync_boost"),
    *("sw_thermal", "hw_thermal", "hw_power_brake", "display_clocks"),
)
_PEER_STATUSES = (  # nvmlGpuP2PStatus_t
    *("OK", "ChipsetNotSupported", "GPUNotSupported", "TopologyNotSupported"),
    *("DisabledByRegKey", "NotSupported"),
)


def xid_counts(xids: Iterable[Xid], window_s: float) -> LabelledCounts:
    """How often each Xid came in the last `window_s`."""
    since, counts = time.monotonic() - window_s, Counter[str]()
    for xid in xids:
        counts[str(xid.code)] += sum(when >= since for when in xid.times)
    return _in_window("xid", counts, window_s)


class ClockEvents:
    """In how many samples of the last `window_s` each reason held a GPU's clocks down."""

    def __init__(self, window_s: float) -> None:
        self._window_s = window_s
        self._seen: deque[tuple[float, dict[int, int]]] = deque()

    def add(self, sample: Sample) -> None:
        """Note one sample."""
        now = time.monotonic()
        bits = {seen.device.gpu.index: seen.reading.clock_reasons for seen in sample.observations}
        self._seen.append((now, {gpu: some for gpu, some in bits.items() if some is not None}))
        while self._seen[0][0] < now - self._window_s:
            self._seen.popleft()

    def counts(self, gpu: int) -> LabelledCounts:
        """No series if the reasons are unknown."""
        samples = Counter(bits[gpu] for _, bits in self._seen.copy() if gpu in bits)
        counts = {
            name: sum(count for bits, count in samples.items() if bits >> bit & 1)
            for bit, name in enumerate(_CLOCK_EVENTS)
        }
        return _in_window("clock_event", counts, self._window_s) if samples else []


def peer_statuses(peers: Mapping[tuple[int, int], int], gpu: int) -> LabelledCounts:
    """One series for each other GPU."""
    names = dict(enumerate(_PEER_STATUSES))
    return [
        ({"peer_gpu": str(peer), "link_status": names.get(status, "Unknown")}, status)
        for (index, peer), status in peers.items()
        if index == gpu
    ]


def _in_window(label: str, counts: Mapping[str, int], window_s: float) -> LabelledCounts:
    window = {"window_size_in_ms": f"{window_s * 1000:.0f}"}
    found = [(window | {label: name}, count) for name, count in counts.items() if count]
    return found or [(window, 0)]
