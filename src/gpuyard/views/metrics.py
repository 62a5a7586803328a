"""A sample as Prometheus metrics: dcgm-exporter's, and gpuyard's own."""

from collections import Counter as Tally
from collections.abc import Iterator
from itertools import takewhile

from prometheus_client.exposition import generate_latest
from prometheus_client.metrics_core import Metric

from gpuyard.flows.watch import Outlook
from gpuyard.model.gpu import Device, Process
from gpuyard.model.reading import ACTIVITIES
from gpuyard.node.host import Host
from gpuyard.observe.counters_file import DRIVER_LABEL, Counters
from gpuyard.observe.holders import UNKNOWN_USER, holders_of, schedulable
from gpuyard.observe.sampler import Observation, Sample
from gpuyard.observe.verdict import verdict_of
from gpuyard.views.terminal import plain

_OWN = {
    "healthy": "1 while samples are fresh and every source of activity answers.",
    "simulated": "1 if this node is simulated.",
    "gpu_up": "0 if the driver has lost the GPU.",
    "gpu_sm_active_ratio": "SM activity of the whole GPU; under MIG, weighted by SMs.",
    "mig_enabled": "1 if MIG mode is on.",
    "mig_mode_pending": "1 if a change of MIG mode waits for a reset.",
    "device_verdict": "1, with the verdict on a GPU or MIG instance as a label.",
    "device_suspect": "1 if DCGM's activity is not to be trusted, and so is left out.",
    "device_processes": "Processes on a GPU or MIG instance.",
    "process_memory_bytes": "GPU memory of the processes with this user and name.",
}
_MAX_NAME = 64


class Exposition:
    """Turns outlooks into the text of `/metrics`."""

    def __init__(self, host: Host, driver: str | None, counters: Counters) -> None:
        self._host, self._counters = host, counters
        self._driver = {DRIVER_LABEL: driver} if driver and counters.driver_label else {}

    def text(self, outlook: Outlook) -> bytes:
        """An unknown or stale value is absent."""
        own = {name: Metric(f"gpuyard_{name}", text, "gauge") for name, text in _OWN.items()}
        # The library would add _total to a counter's name, which dashboards do not expect.
        dcgm = [
            Metric(c.name, c.help.rstrip(".") + ".", "gauge" if c.kind == "gauge" else "unknown")
            for c in self._counters.exported
        ]
        node = {"Hostname": self._host.name, "hostname": self._host.name}
        _add(own["healthy"], node, outlook.healthy)
        _add(own["simulated"], node, self._host.simulated)
        if outlook.sample:
            self._add_gpus(own, node, outlook.sample)
            for seen in schedulable(outlook.sample):
                self._add_device(own, dcgm, _identity(seen.device) | node, seen)
        filled = _Filled([metric for metric in (*dcgm, *own.values()) if metric.samples])
        return generate_latest(filled).replace(b" untyped\n", b" counter\n")

    def _add_gpus(self, own: dict[str, Metric], node: dict[str, str], sample: Sample) -> None:
        for seen in (found for found in sample.observations if not found.device.instance):
            gpu, labels = seen.device.gpu, _identity(seen.device) | node
            _add(own["gpu_up"], labels, not gpu.lost)
            if not seen.reading.suspect:
                _add(own["gpu_sm_active_ratio"], labels, seen.reading.sm_active)
            if gpu.mig:
                _add(own["mig_enabled"], labels, gpu.mig.current)
                _add(own["mig_mode_pending"], labels, gpu.mig.pending != gpu.mig.current)

    def _add_device(
        self,
        own: dict[str, Metric],
        dcgm: list[Metric],
        identity: dict[str, str],
        seen: Observation,
    ) -> None:
        labels, reading = identity | _holders(seen.processes or ()), seen.reading
        compatible = labels | self._driver
        for metric, counter in zip(dcgm, self._counters.exported, strict=True):
            if not (reading.suspect and counter.field.attribute in ACTIVITIES):
                _add(metric, compatible, counter.field.value(reading))
        _add(own["device_verdict"], labels | {"verdict": verdict_of(reading)}, 1)
        _add(own["device_suspect"], labels, bool(reading.suspect))
        _add(
            own["device_processes"], labels, None if seen.processes is None else len(seen.processes)
        )
        memory: Tally[tuple[str, str]] = Tally()
        for process in seen.processes or ():
            if process.memory_bytes is not None:
                memory[process.user or UNKNOWN_USER, _process_name(process)] += process.memory_bytes
        for (user, name), used in memory.items():
            _add(own["process_memory_bytes"], identity | {"user": user, "process": name}, used)


class _Filled(list[Metric]):
    def collect(self) -> Iterator[Metric]:
        return iter(self)


def _add(metric: Metric, labels: dict[str, str], value: float | None) -> None:
    if value is not None:
        metric.add_sample(metric.name, labels, float(value))


def _identity(device: Device) -> dict[str, str]:
    gpu, instance = device.gpu, device.instance
    labels = {
        "gpu": str(gpu.index),
        "UUID": gpu.uuid or "",
        "pci_bus_id": gpu.pci_bus_id or "",
        "device": "" if gpu.minor is None else f"nvidia{gpu.minor}",
        "modelName": gpu.name or "",
    }
    if instance:
        labels |= {"GPU_I_PROFILE": instance.profile.name, "GPU_I_ID": str(instance.gi)}
    return labels


def _holders(processes: tuple[Process, ...]) -> dict[str, str]:
    names = zip(("user", "hpc_job", "container"), holders_of(processes), strict=True)
    return {label: plain(",".join(values)) for label, values in names if values}


def _process_name(process: Process) -> str:
    """The program and its first word. Later arguments can hold secrets, and vary without end."""
    words = takewhile(lambda word: word[0] != "-", (process.command or "?").split()[:2])
    return plain(" ".join(word.rpartition("/")[2] for word in words))[:_MAX_NAME]


def missing_counters(counters: Counters, sample: Sample | None) -> Iterator[str]:
    """A line for the counters that gpuyard never has, and one for each cause on this node."""
    if counters.unsupplied:
        yield f"gpuyard cannot supply {', '.join(counters.unsupplied)}."
    missing: dict[str, dict[str, None]] = {}
    for seen in schedulable(sample) if sample else ():
        for counter in counters.exported:
            if cause := seen.reading.unknown.get(counter.field.attribute):
                missing.setdefault(cause, {})[counter.name] = None
    for cause, names in missing.items():
        yield f"Absent on some or all devices ({cause}): {', '.join(names)}."
