"""Fitting a file of workloads onto a node, with their recordings and the replicas that run."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from gpuyard.driver.node import Node
from gpuyard.fitting.assign import Fit, as_displays_allow, fit, healthy, resized
from gpuyard.fitting.background import background_notes, without_background
from gpuyard.fitting.matching import jobs_of, match, places_of
from gpuyard.fitting.needs import Assignment, model_of, slot_of
from gpuyard.fitting.soft import fit_soft
from gpuyard.fitting.workloads import Workload, read_workloads
from gpuyard.host.caller import caller_uid
from gpuyard.host.files import read_text
from gpuyard.host.leases import read_leases
from gpuyard.host.tracing import strays_on
from gpuyard.mig.config.export import exported
from gpuyard.mig.plan.busy import with_leases
from gpuyard.model.caps import Caps
from gpuyard.model.errors import BadInput, GpuyardError
from gpuyard.model.gpu import Gpu, MigMode, usable_devices
from gpuyard.model.lease import Leases
from gpuyard.run.company import Company

LABEL = "fit"
HEADROOM = 0.05
_SETTLING_S = 2.0


@dataclass(frozen=True)
class FitInputs:
    """Workloads, and a node as it is: `gpus` have their leases' holders among their processes.

    Those leave out background jobs, which give way to replicas. They are in `with_background`.
    `leased_replicas` has the workload and number of every replica that runs, placed or not.
    """

    workloads: list[Workload]
    folder: Path
    gpus: tuple[Gpu, ...]
    running: list[Assignment]
    neighbours: dict[int, Company]
    with_background: tuple[Gpu, ...]
    leased_replicas: frozenset[tuple[str, int]]

    @property
    def planned(self) -> list[Workload]:
        """The workloads that get places."""
        return [workload for workload in self.workloads if not workload.background]

    @property
    def background(self) -> list[Workload]:
        """The others."""
        return [workload for workload in self.workloads if workload.background]

    def fit(
        self, soft: bool, headroom: float, keep_whole: int = 0, gpu_count: int | None = None
    ) -> Fit:
        """The plan for these GPUs, or for `gpu_count` like them."""
        plan = self._fit(self.gpus, soft, headroom, keep_whole, gpu_count)
        borrowed = {gpu.index for gpu in self.with_background if gpu not in self.gpus}
        if borrowed and not soft and borrowed & self._partitioned_by(plan):
            with suppress(GpuyardError):  # none gives way to a change of partitions
                plan = self._fit(self.with_background, soft, headroom, keep_whole, gpu_count)
        if not self.background:
            return plan
        plan = replace(plan, background=tuple(self.background))
        return replace(plan, notes=(*plan.notes, *background_notes(plan, self.gpus)))

    def _partitioned_by(self, plan: Fit) -> set[int]:
        under_mig = {gpu.index for gpu in self.gpus if gpu.mig_enabled}
        return {one.gpu for one in plan.assignments if one.slot.profile or one.gpu in under_mig}

    def _fit(
        self, node: Sequence[Gpu], soft: bool, headroom: float, keep_whole: int, count: int | None
    ) -> Fit:
        gpus = node if count is None else resized(node, count)
        running = [one for one in self.running if one.gpu < len(gpus)]
        if soft:
            return fit_soft(self.planned, gpus, self.neighbours, headroom, keep_whole, running)
        try:
            plan = fit(self.planned, gpus, headroom, keep_whole, running)
        except BadInput:
            raise
        except GpuyardError as error:
            if (needed := self._soft_gpus(gpus, headroom, keep_whole)) is None:
                raise
            raise GpuyardError(
                f"{error}\nAs soft slices (--soft) they would fit, on {needed}."
            ) from None
        needed = self._soft_gpus(gpus, headroom, keep_whole)
        if needed is None or needed >= plan.gpus_used:
            return plan
        note = (
            f"soft slices (fit --soft) would take {needed} of the GPUs, not {plan.gpus_used}, "
            "with no root and less isolation."
        )
        return replace(plan, notes=(*plan.notes, note))

    def on_present_layout(self, headroom: float) -> list[Assignment] | None:
        """The missing replicas on the devices that are free now, if all of them find one."""
        gpus, _ = as_displays_allow(healthy(self.gpus)[0])
        models = list(dict.fromkeys(map(model_of, gpus)))
        free = [device for device in usable_devices(gpus) if not device.may_have_jobs]
        return match(jobs_of(self.planned, models, headroom, self.running), places_of(free))

    def without_a_change(self, headroom: float) -> list[Assignment] | None:
        """`on_present_layout`, unless it spends a whole GPU where a slice would do."""
        present = self.on_present_layout(headroom)
        return None if any(one.wastes_a_gpu(headroom) for one in present or ()) else present

    def _soft_gpus(self, gpus: Sequence[Gpu], headroom: float, keep_whole: int) -> int | None:
        """How many GPUs soft slices would take, if idle ones had MIG off."""
        plain = [
            gpu
            if any(one.processes for one in gpu.instances) or not gpu.mig_enabled
            else replace(gpu, mig=MigMode(False, False), instances=())
            for gpu in gpus
        ]
        with suppress(GpuyardError):
            return fit_soft(
                self.planned,
                plain,
                self.neighbours,
                headroom,
                keep_whole,
                self.running,
                exact=False,
            ).gpus_used
        return None


def read_inputs(node: Node, file: str | Path) -> FitInputs:
    """Read the file, its recordings and the node."""
    folder = Path(file).absolute().parent
    workloads = read_workloads(read_text(file), "standard input" if file == "-" else str(file))
    return inputs_of(node, [_measured(workload, folder) for workload in workloads], folder)


def inputs_of(node: Node, workloads: list[Workload], folder: Path) -> FitInputs:
    """Read the node. An MPS server is no job: it goes with its clients."""
    found, leases, uid = node.gpus(), _settled_leases(node), caller_uid()
    every, held = without_background(found, leases)
    gpus = _occupied(every, held)
    whole = [d for d in usable_devices(every) if not d.instance and d.processes is not None]
    neighbours = {
        device.gpu.index: Company(
            device, leases.holders(device), strays_on(device, holders), uid
        ).all_awake()
        for device, holders in zip(whole, map(held.holders, whole), strict=True)
        if all(holder.soft and holder.uid == uid for holder in holders)
    }
    planned = [workload for workload in workloads if not workload.background]
    own = (one for one in leases.all_holders if uid in (0, one.uid))
    return FitInputs(
        workloads,
        folder,
        gpus,
        running_replicas(planned, gpus, held, uid),
        neighbours,
        _occupied(found, leases),
        frozenset((one.workload or "", one.replica or 0) for one in own),
    )


def _occupied(gpus: Sequence[Gpu], leases: Leases) -> tuple[Gpu, ...]:
    return tuple(
        replace(gpu, processes=tuple(p for p in gpu.processes if not p.is_mps_server))
        if gpu.processes
        else gpu
        for gpu in with_leases(gpus, leases)
    )


def _settled_leases(node: Node) -> Leases:
    """A lease that is half taken would show its replica as missing, and its slice as busy."""
    deadline, before = time.monotonic() + _SETTLING_S, None
    while True:
        leases = read_leases(node.host)
        now = {(key, h.job, h.workload) for key, held in leases.held.items() for h in held}
        if (now == before and all(job for _, job, _ in now)) or time.monotonic() > deadline:
            return leases
        before = now
        time.sleep(0.005)


def running_replicas(
    workloads: Sequence[Workload], gpus: Sequence[Gpu], held: Leases, uid: int
) -> list[Assignment]:
    """This user's, since another's workload may have the same name. Root counts everyone's."""
    named = {workload.name: workload for workload in workloads}
    running: dict[tuple[str, int | None], list[Assignment]] = {}
    for holder, devices in held.jobs(usable_devices(gpus)).items():
        workload, replica = named.get(holder.workload or ""), holder.replica
        if (
            workload
            and replica is not None
            and 0 <= replica < workload.replicas
            and uid in (0, holder.uid)
        ):
            caps = Caps(holder.memory_bytes, holder.sms) if holder.memory_bytes else None
            running[workload.name, replica] = [
                Assignment(workload, replica, d.gpu.index, slot_of(d), caps, d.label, running=True)
                for d in devices
            ]
    return [one for some in running.values() for one in some]


def config_of(inputs: FitInputs, plan: Fit, gpu_count: int | None = None) -> dict[str, Any]:
    """The mig-parted config that sets a plan up."""
    more = gpu_count is not None and gpu_count > len(inputs.gpus)
    gpus = resized(inputs.gpus, gpu_count or 0) if more else inputs.gpus
    return exported(gpus, plan.layouts, LABEL)


def _measured(workload: Workload, folder: Path) -> Workload:
    """A recording's path is relative to the file that names it."""
    if workload.recording is None:
        return workload
    from gpuyard.profile.load import demand_of

    path = folder / os.path.expanduser(workload.recording)
    try:
        demand = demand_of(path, workload.max_slowdown, workload.memory_bytes)
    except BadInput as error:
        raise BadInput(f"{workload.name}: {error}") from None
    return replace(workload, demand=demand)
