"""Running a job on the slice or GPUs that serve it, beside the near CPUs."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from gpuyard.driver.node import Node
from gpuyard.driver.topology import read_topology
from gpuyard.host.affinity import near_cpus, planned_cpus
from gpuyard.host.job import become_caller, caller_uid
from gpuyard.host.leases import read_leases
from gpuyard.host.process_tree import JOBS, mark_of
from gpuyard.model.errors import BadInput, GpuyardError
from gpuyard.model.gpu import Device, Gpu
from gpuyard.model.lease import Terms
from gpuyard.model.tell import Tell
from gpuyard.model.topology import GpuSite, Topology
from gpuyard.model.units import format_duration, format_size
from gpuyard.model.visible import cuda_name, visible_env
from gpuyard.run.acquire import Claim, acquire, candidates, choose, company_on
from gpuyard.run.choice import NotInLayout, Request
from gpuyard.run.company import processes_text
from gpuyard.run.containers import apptainer, oci
from gpuyard.run.containers.image import Container, require_compatible
from gpuyard.run.create import to_be_carved
from gpuyard.run.fairness.policy import Limits, limits_of
from gpuyard.run.keeping.guard import Guard
from gpuyard.run.keeping.keeper import Keeping, run_kept
from gpuyard.run.keeping.kept_job import Job
from gpuyard.run.soft.daemon import Daemon, require_mps
from gpuyard.run.soft.preload import cap_library, soft_env
from gpuyard.run.tmux import warn_of_tmux


@dataclass(frozen=True, kw_only=True)
class DeviceRun:
    """A command, what it asks for, and how it is started. `env` is added to the job's."""

    argv: tuple[str, ...]
    request: Request
    env: Mapping[str, str] = field(default_factory=dict)
    container: Container | None = None
    wait_s: float = 0
    time_s: float | None = None
    terms: Terms = field(default_factory=Terms)
    numbers: bool = False
    force: bool = False
    sim: str | None = None

    @property
    def engine(self) -> str | None:
        """Its container's engine."""
        return self.container.engine if self.container else None


@dataclass(frozen=True)
class Start:
    """One process, its devices, and what CUDA calls them inside it."""

    job: Job
    devices: tuple[Device, ...]
    inside: tuple[str, ...]


def run_on_devices(
    node: Node, run: DeviceRun, tell: Tell, settled: Callable[[], None] = lambda: None
) -> int:
    """Lease, run to the end, and give the job's exit code.

    `settled` is called once the job has started, or has a place in the queue.
    """
    claim, limits = _claim(node, run)
    if run.request.soft and run.engine != "docker":
        become_caller()  # the MPS daemon and its files are the job's user's
    if run.container:
        _check_container(node, run, run.container, tell, pull=True)
    warn_of_tmux(run.argv, tell)
    grants = acquire(node, claim, tell, settled)
    device = grants[0].devices[0]
    daemon = Daemon(node.host, [device]) if run.request.soft else None

    def tidy() -> None:
        if daemon:
            daemon.await_end()
        if run.request.create:
            from gpuyard.mig.apply.carve import remove_temporary

            try:
                remove_temporary(node, tell)
            except GpuyardError as error:  # the job's exit code must still come through
                tell(f"warning: the slice stays until the next change: {error}")

    with ExitStack() as cleanup:
        cleanup.callback(tidy)
        for grant in grants:
            cleanup.enter_context(grant.lease)
        if daemon:
            grants[0].lease.beside.enter_context(daemon.joined())
        groups = [(grant.lease.job, grant.devices) for grant in grants]
        starts = _starts(node, read_topology(node), groups, run, os.sched_getaffinity(0), tell)
        tell(_running_on(node, run, [device for grant in grants for device in grant.devices]))
        node.release()
        keepings = []
        for start, (devices, lease) in zip(starts, grants, strict=True):
            if limits.time_s and lease.terms.since:
                lease.terms = replace(lease.terms, ends=lease.terms.since + limits.time_s)
            caps = run.request.caps_on(devices[0])
            guard = Guard(node, devices, limits, caps, daemon.pipes if daemon else None)
            keepings.append(Keeping(start.job, lease, guard))
        return run_kept(node.host, keepings, tidy, settled)


def preview(node: Node, run: DeviceRun, tell: Tell) -> list[Start]:
    """What `run_on_devices` would start now. Nothing is leased, pulled or created."""
    claim, _ = _claim(node, run)
    if run.container:
        _check_container(node, run, run.container, tell, pull=False)
    gpus = node.gpus()
    chosen = [to_be_carved(gpus, run.request)] if run.request.create else choose(node, gpus, claim)
    if run.request.soft:
        require_mps(node.host, chosen[0])
    groups = [(device,) for device in chosen] if run.request.each else [tuple(chosen)]
    topology = read_topology(node, gpus)
    jobs = [(None, group) for group in groups]
    return _starts(node, topology, jobs, run, planned_cpus(topology), tell)


def _claim(node: Node, run: DeviceRun) -> tuple[Claim, Limits]:
    limits = limits_of(node.host, caller_uid())
    if run.time_s and limits.time_s and run.time_s > limits.time_s:
        raise BadInput(
            f"--time is over the policy's limit for you, {format_duration(limits.time_s)}. "
            "Ask for less, or ask the admin."
        )
    claim = Claim(run.request, caller_uid(), run.wait_s, limits.gpus, run.terms)
    return claim, replace(limits, time_s=run.time_s or limits.time_s)


def _starts(
    node: Node,
    topology: Topology,
    groups: Sequence[tuple[str | None, tuple[Device, ...]]],
    run: DeviceRun,
    allowed: Collection[int] | None,
    tell: Tell,
) -> list[Start]:
    """`groups` has each process's devices, after its job's id once it has a lease."""
    site = {gpu.index: gpu for gpu in topology.gpus}
    starts, warnings = [], []
    for index, (job_id, devices) in enumerate(groups):
        sites = [site[device.gpu.index] for device in devices]
        cpus, warning = near_cpus(sites, allowed)
        warnings += [warning] if warning else []
        if len(devices) > 1 and any(device.instance for device in devices):
            warnings.append("a CUDA process uses only one slice. --each starts a process on each")
        names = _names(node, run, devices, sites)
        env = {
            **run.env,
            **visible_env(names),
            "GPUYARD_DEVICE": ",".join(d.label for d in devices),
        }
        if job_id:
            env[JOBS] = mark_of(job_id)
        if run.request.each:
            env |= {"GPUYARD_INDEX": str(index), "GPUYARD_COUNT": str(len(groups))}
        if run.sim:
            env["GPUYARD_SIM"] = run.sim
        shared: list[Path] = []
        if run.request.soft or run.request.share:
            _say_who_is_there(node, run.request, devices[0], job_id, tell)
        if run.request.soft:
            variables, shared = _soft(node, run, devices[0], tell)
            env |= variables
        nodes = {at.numa for at in sites}
        job = Job(list(run.argv), env, cpus, nodes.pop() if cpus and len(nodes) == 1 else None)
        if run.container and run.engine == "apptainer":
            _, image, arguments = run.container
            argv, env = apptainer.command(image, arguments, run.argv, env, shared)
            job = job._replace(argv=argv, env=env)
        elif run.container:
            job = oci.container_job(*run.container, job, devices, shared, private=run.env)
        starts.append(Start(job, devices, tuple(names)))
    for warning in dict.fromkeys(warnings):
        tell(f"warning: {warning}.")
    if run.request.share:
        tell(
            f"Reserving {format_size(run.request.least_bytes)} of a shared GPU. Nothing enforces "
            "it: a job can take more. --soft holds a job to its share."
        )
    return starts


def _names(
    node: Node, run: DeviceRun, devices: Sequence[Device], sites: Sequence[GpuSite]
) -> list[str]:
    """What the job's `CUDA_VISIBLE_DEVICES` lists."""
    renumbered = run.engine in ("docker", "podman")
    if run.numbers and len(devices) == 1 and (run.request.soft or renumbered):
        return ["0"]  # the only device of its daemon, or of its container
    if run.request.soft:
        return [cuda_name(devices[0])]
    if renumbered:
        return oci.names_inside(devices)
    names = [
        cuda_name(device) if device.instance else str(at.visible_as)
        for device, at in zip(devices, sites, strict=True)
    ]
    if run.numbers and not all(map(str.isdecimal, names)):
        from gpuyard.run.numbers import numbers_for

        return numbers_for(node.host, devices)
    return names


def _say_who_is_there(
    node: Node, request: Request, device: Device, job_id: str | None, tell: Tell
) -> None:
    neighbours = [one for one in read_leases(node.host).holders(device) if one.job != job_id]
    company = company_on(node, device, neighbours, request, caller_uid())
    if company.strays:
        tell(
            f"warning: the job shares device {device.label} with what gpuyard did not start, "
            f"which can grow at any time: {processes_text(company.strays)}"
        )
    if not request.soft:
        return
    caps, common = request.caps_on(device), Daemon(node.host, [device]).is_common
    if others := company._replace(common_daemon=common).outside_our_daemon:
        users = ", ".join(dict.fromkeys(str(holder.user) for holder in others))
        tell(
            f"warning: the job takes turns with the jobs of {users} on device {device.label}. "
            "Only the soft slices of one user run at once."
        )
    elif company.holders and not (caps and caps.sms and all(h.sms for h in company.holders)):
        tell("warning: a job without --sms can use every SM, which slows the others on its GPU.")


def _soft(
    node: Node, run: DeviceRun, device: Device, tell: Tell
) -> tuple[dict[str, str], list[Path]]:
    """The variables of a soft slice, and the folders that a container must share for it."""
    caps, daemon = run.request.caps_on(device), Daemon(node.host, [device])
    assert caps
    library = cap_library(tell)
    shared = [daemon.pipes, library.parent] if library else [daemon.pipes]
    return soft_env(device, caps, daemon.pipes, library, inherit=not run.container), shared


def _running_on(node: Node, run: DeviceRun, devices: Sequence[Device]) -> str:
    where = "simulated device" if node.host.simulated else "device"
    where += " " + ", ".join(f"{device.label} ({device.name})" for device in devices)
    caps = run.request.caps_on(devices[0])
    if not (caps and run.request.soft):
        return f"Running on {where}."
    sms = f" and {caps.sms} of {devices[0].sm_count} SMs" if caps.sms else ""
    return f"Running on {where}, capped at {format_size(caps.memory_bytes)}{sms}."


def _check_container(
    node: Node, run: DeviceRun, container: Container, tell: Tell, pull: bool
) -> None:
    gpus: Sequence[Gpu] = node.gpus()
    if not run.request.create:
        with suppress(NotInLayout):  # that is for the choice to say
            gpus = [device.gpu for device in candidates(gpus, run.request)]
    for warning in require_compatible(node, container, gpus, force=run.force, pull=pull):
        tell(f"warning: {warning}.")
