"""A sample as Prometheus metrics: dcgm-exporter's, and gpuyard's own."""

import time
from collections import Counter as Tally
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from gpuyard.driver.board import read_labels, read_peers
from gpuyard.driver.node import Node
from gpuyard.exporter.counters_file import CLOCK_EVENTS, PEER_STATUS, XID_COUNT, MetricSelection
from gpuyard.exporter.events import ClockEvents, LabelledCounts, peer_statuses, xid_counts
from gpuyard.exporter.families import Family, labels_text
from gpuyard.exporter.holders import holders_on
from gpuyard.exporter.settings import Settings
from gpuyard.host.occupants import Occupancy
from gpuyard.metrics.fields import ACTIVITIES, XID
from gpuyard.metrics.health import ailments_of
from gpuyard.metrics.monitor import MonitorState
from gpuyard.metrics.sampler import Observation, Sample
from gpuyard.model.command import process_name
from gpuyard.model.gpu import Device, usable_devices
from gpuyard.model.layout import mode_pending
from gpuyard.model.lease import gpu_share
from gpuyard.model.units import MIB
from gpuyard.profile.verdict import verdict_of
from gpuyard.ui.terminal import plain
from gpuyard.usage.attribution import UNKNOWN_USER, schedulable

if TYPE_CHECKING:
    from gpuyard.exporter.kubelet import Allocation
    from gpuyard.usage.history_files import HistoryFiles

_OWN = {
    "healthy": "1 while samples are fresh and every source of activity answers.",
    "simulated": "1 if this node is simulated.",
    "kubelet_up": "0 while the kubelet does not answer, so that pod labels are absent.",
    "history_unwritten_seconds": "Time that --record holds in memory, since it cannot write.",
    "history_lost_seconds_total": "Time that --record could neither write nor hold.",
    "history_stuck_files": "Old files that --record cannot remove, compress or make private.",
    "gpu_up": "0 if the driver has lost the GPU.",
    "gpu_sm_active_ratio": "SM activity of the whole GPU; under MIG, weighted by SMs.",
    "gpu_ailments": "Things wrong with the GPU, by kind and grade; status names them.",
    "xid_errors_total": "Xid errors, by code and by the action that it calls for.",
    "xid_age_seconds": "Time since the last Xid error with this code.",
    "mig_enabled": "1 if MIG mode is on.",
    "mig_mode_pending": "1 if a change of MIG mode waits for a reset.",
    "device_verdict": "1, with the verdict on a GPU or MIG instance as a label.",
    "device_suspect": "1 if the activity is not to be trusted, and so is left out.",
    "device_processes": "Processes on a GPU or MIG instance.",
    "process_memory_bytes": "GPU memory of the processes with this user and name.",
    "lease_gpus": "How much of a GPU a lease on this GPU or MIG instance has reserved.",
    "lease_memory_bytes": "The memory cap of a soft slice, or what a sharing job has reserved.",
    "lease_sms": "The SM cap of a soft slice.",
    "lease_idle_seconds": "Time for which a leased job has not used its GPU.",
    "lease_parked_gpus": "How much of a GPU a parked job has given back.",
    "lease_parked_bytes": "The GPU memory that a parked job has on the host.",
    "lease_background": "1 for a background job, which holds nothing and gives way.",
    "lease_lends": "1 for a job that lends its idle time.",
    "queue_length": "Jobs that wait for a device.",
    "waiting_jobs": "Jobs of this user that wait for a device.",
    "longest_wait_seconds": "Time since the job that has waited longest arrived.",
    "draining": "1 while a change of partitions keeps new jobs off some devices.",
}
_NO_XID = ',err_code="0",err_msg="No Error"'
_MOST_WHEN_UNUSED = 200 * MIB  # an empty MIG instance shows about half of this as used


class Exposition:
    """Turns monitor states into the text of `/metrics`, one at a time.

    It asks the driver only when it is made.
    """

    def __init__(
        self,
        node: Node,
        counters: MetricSelection,
        settings: Settings,
        history: "HistoryFiles | None" = None,
    ) -> None:
        self._simulated, self._settings, self._history = node.host.simulated, settings, history
        name = settings.hostname
        self._node = {"Hostname": name, "hostname": name} if name else {}
        self._own = {
            name: Family(f"gpuyard_{name}", "counter" if name.endswith("_total") else "gauge", text)
            for name, text in _OWN.items()
        }
        self._dcgm = {c.name: Family(c.name, c.kind, c.help) for c in counters.exported}
        self._fields = [(self._dcgm[c.name], c.field) for c in counters.exported if c.field]
        handles = node.handles()
        self._boards = {i: read_labels(handle, counters.labels) for i, handle in handles.items()}
        self._peers = read_peers(handles) if PEER_STATUS in self._dcgm else {}
        self._clock_events = ClockEvents(settings.clock_window_s)
        self._occupancy = Occupancy(node.host)

    def note(self, sample: Sample) -> None:
        """Call with every sample, scraped or not."""
        if CLOCK_EVENTS in self._dcgm:
            self._clock_events.add(sample)

    def text(self, state: MonitorState, pods: "Sequence[Allocation] | None" = None) -> bytes:
        """An unknown or stale value is absent. `pods` is None where the kubelet has not said."""
        node = labels_text(self._node)
        self._own["healthy"].add(node, state.healthy)
        self._own["simulated"].add(node, self._simulated)
        if self._settings.kubelet:
            self._own["kubelet_up"].add(node, pods is not None)
        if self._history:
            self._own["history_unwritten_seconds"].add(node, round(self._history.unwritten_s, 1))
            self._own["history_lost_seconds_total"].add(node, round(self._history.lost_s, 1))
            self._own["history_stuck_files"].add(node, self._history.stuck)
        self._occupancy.refresh()
        self._add_queue()
        if sample := state.sample:
            for seen in sample.observations:
                if not seen.device.instance:
                    self._add_gpu(sample, seen)
            for seen in self._settings.devices.of(sample):
                self._add_device(sample, seen, pods or ())
        families = (*self._dcgm.values(), *self._own.values())
        return "".join([family.take() for family in families]).encode(errors="replace")

    def _add_queue(self) -> None:
        node, queue = labels_text(self._node), self._occupancy.leases.queue
        jobs = [waiter for waiter in queue if not waiter.drain]
        self._own["queue_length"].add(node, len(jobs))
        self._own["draining"].add(node, len(jobs) < len(queue))
        if arrivals := [job.since for job in jobs if job.since]:
            self._own["longest_wait_seconds"].add(node, round(time.time() - min(arrivals), 1))
        for user, count in Tally(plain(job.user or UNKNOWN_USER) for job in jobs).items():
            self._own["waiting_jobs"].add(labels_text(self._node | {"user": user}), count)

    def _add_leases(self, device: Device, identity: dict[str, str]) -> None:
        inside = filter(device.contains, usable_devices([device.gpu]))
        for holder, held in self._occupancy.leases.jobs(inside).items():
            if holder.job is None:
                continue
            own = {"user": plain(holder.user or UNKNOWN_USER), "lease": holder.job}
            if holder.workload:
                own |= {"workload": plain(holder.workload), "replica": str(holder.replica)}
            labels, idle_s = labels_text(identity | own), holder.idle_s(time.time())
            gpus = sum(gpu_share(one, holder.memory_bytes, holder.sms) for one in held)
            gpus = 0 if holder.background else gpus
            self._own["lease_gpus"].add(labels, round(gpus, 6) if holder.has_room else 0)
            self._own["lease_background"].add(labels, holder.background or None)
            self._own["lease_lends"].add(labels, holder.lends or None)
            if not holder.has_room:
                self._own["lease_parked_gpus"].add(labels, round(gpus, 6))
                self._own["lease_parked_bytes"].add(labels, holder.host_bytes)
            self._own["lease_memory_bytes"].add(labels, holder.memory_bytes)
            self._own["lease_sms"].add(labels, holder.sms)
            self._own["lease_idle_seconds"].add(labels, idle_s and round(idle_s, 1))

    def _add_gpu(self, sample: Sample, seen: Observation) -> None:
        gpu, labels = seen.device.gpu, labels_text(self._identity(seen.device))
        self._own["gpu_up"].add(labels, not gpu.lost)
        if not seen.reading.suspect:
            self._own["gpu_sm_active_ratio"].add(labels, seen.reading.sm_active)
        if gpu.mig:
            self._own["mig_enabled"].add(labels, gpu.mig.current)
            self._own["mig_mode_pending"].add(labels, mode_pending(gpu))
        kinds = Tally((one.code, one.severity) for one in ailments_of(sample, seen))
        for (code, severity), count in kinds.items():
            self._own["gpu_ailments"].add(f'{labels},kind="{code}",grade="{severity}"', count)
        for xid in sample.xids_on(seen.device):
            where = "" if xid.gi is None else f',GPU_I_ID="{xid.gi}"'
            named = f'{labels}{where},xid="{xid.code}",action="{xid.action}"'
            self._own["xid_errors_total"].add(named, xid.count)
            self._own["xid_age_seconds"].add(named, round(time.monotonic() - xid.times[-1], 1))

    def _add_device(self, sample: Sample, seen: Observation, pods: "Sequence[Allocation]") -> None:
        identity, reading, processes = self._identity(seen.device), seen.reading, seen.processes
        verdict, computed = verdict_of(reading), self._computed(sample, seen)
        xids = sample.xids_on(seen.device)
        last_xid = f',err_code="{xids[-1].code}",err_msg="{xids[-1].meaning}"' if xids else _NO_XID
        # From a container the driver lists no process of the host, yet shows their memory.
        hidden = processes is None or (
            not processes and (reading.memory_used_bytes or 0) > _MOST_WHEN_UNUSED
        )
        occupants = self._occupancy.on(seen.device, processes)
        if any(occupant.holder for occupant in occupants):
            self._add_leases(seen.device, identity)
        for holder in holders_on(seen.device, occupants, pods, self._settings):
            labels = labels_text(identity | holder.labels)
            board = labels_text(self._boards.get(seen.device.gpu.index, {}))
            full = f"{labels},{board}" if board else labels
            for family, field in self._fields:
                if not (reading.suspect and field.name in ACTIVITIES):
                    family.add(full + last_xid if field.tag == XID else full, field.value(reading))
            for name, series in computed.items():
                for own, value in series:
                    self._dcgm[name].add(f"{full},{labels_text(own)}", value)
            self._own["device_verdict"].add(f'{labels},verdict="{verdict}"', 1)
            self._own["device_suspect"].add(labels, bool(reading.suspect))
            self._own["device_processes"].add(labels, None if hidden else len(holder.processes))
        memory: Tally[tuple[str, str]] = Tally()
        for process in processes or ():
            if process.memory_bytes is not None and not process.is_mps_server:
                name = plain(process_name(process.command or ""))
                memory[process.user or UNKNOWN_USER, name] += process.memory_bytes
        for (user, name), used in memory.items():
            named = labels_text(identity | {"user": user, "process": name})
            self._own["process_memory_bytes"].add(named, used)

    def _computed(self, sample: Sample, seen: Observation) -> dict[str, LabelledCounts]:
        gpu, found = seen.device.gpu.index, {}
        if XID_COUNT in self._dcgm and XID in seen.reading.extra:
            found[XID_COUNT] = xid_counts(sample.xids_on(seen.device), self._settings.xid_window_s)
        if CLOCK_EVENTS in self._dcgm:
            found[CLOCK_EVENTS] = self._clock_events.counts(gpu)
        if PEER_STATUS in self._dcgm:
            found[PEER_STATUS] = peer_statuses(self._peers, gpu)
        return found

    def _identity(self, device: Device) -> dict[str, str]:
        gpu, instance, model = device.gpu, device.instance, device.gpu.name or ""
        labels = {
            "gpu": str(gpu.index),
            "uuid" if self._settings.old_labels else "UUID": gpu.uuid or "",
            "pci_bus_id": gpu.pci_bus_id or "",
            "device": "" if gpu.minor is None else f"nvidia{gpu.minor}",
            "modelName": "-".join(model.split()) if self._settings.dashed_model else model,
        }
        if instance:
            labels |= {"GPU_I_PROFILE": instance.profile.name, "GPU_I_ID": str(instance.gi)}
        return labels | self._node


def missing_counters(counters: MetricSelection, sample: Sample | None) -> Iterator[str]:
    """A line for the counters that gpuyard never has, and one for each cause on this node."""
    if counters.unsupplied:
        yield f"gpuyard cannot supply {', '.join(counters.unsupplied)}."
    missing: dict[str, dict[str, None]] = {}
    for seen in schedulable(sample) if sample else ():
        for counter in counters.exported:
            if counter.field and (cause := seen.reading.unknown.get(counter.field.name)):
                missing.setdefault(cause, {})[counter.name] = None
    for cause, names in missing.items():
        yield f"Absent on some or all devices ({cause}): {', '.join(names)}."
