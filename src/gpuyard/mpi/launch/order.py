"""Starting an MPI job in its tuned order, or bound by affinity alone."""

import os
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from msgspec import structs

from gpuyard.driver.node import Node
from gpuyard.host.affinity import planned_cpus
from gpuyard.host.job import run_job
from gpuyard.model.errors import BadInput, GpuyardError, NoDriver
from gpuyard.model.tell import Tell
from gpuyard.model.topology import Topology
from gpuyard.mpi.cache import read_mapping
from gpuyard.mpi.launch.binding import Binding, bind_ranks
from gpuyard.mpi.launch.job import MpiJob, read_reports
from gpuyard.mpi.launch.per_rank import job_topology, own_choices_kept
from gpuyard.mpi.mapping import Mapping, check_fits, default_mapping


class PlannedRank(Binding, frozen=True, kw_only=True):
    """What one rank will get. `host` is None where the runner chooses it."""

    rank: int
    host: str | None


class Order(NamedTuple):
    """A mapping that fits the job, and its file."""

    path: Path
    mapping: Mapping
    gpus: int


def choose_order(
    node: Node, job: MpiJob, given: str | None, dry_run: bool, tell: Tell
) -> Order | None:
    """The given mapping, or the cached one for the job's nodes. Says which, or why none."""
    if given:
        if not Path(given).is_file():
            raise BadInput(f"--mapping {given} must be a file that every rank can read.")
        order = _fitting(node, job, Path(given).absolute(), dry_run)
    else:
        try:
            cached = _cached(node, job, dry_run)
        except (GpuyardError, OSError) as error:  # no mapping is worth an allocation
            tell(f"warning: the cached mapping is not used: {error}\nBinding by affinity alone.")
            return None
        if cached is None:
            tell("No mapping is tuned for this command, rank count and node: binding by affinity.")
            return None
        order = cached
    when = f", tuned at {order.mapping.tuned_at}" if order.mapping.tuned_at else ""
    tell(f"Using {given or 'the cached mapping'}{when}.")
    return order


def launch_in_order(
    job: MpiJob, order: Order | None, mps: bool = False
) -> tuple[list[str], dict[str, str]]:
    """The arguments and variables that start the job."""
    flags = ["--mps"] if mps else []
    if order is None:
        return job.launch(flags)
    nodes = [slot // order.gpus for slot in order.mapping.mapping]
    return job.launch([*flags, f"--mapping={order.path}"], nodes)


def plan_ranks(node: Node, job: MpiJob, order: Order | None, tell: Tell) -> list[PlannedRank]:
    """Every rank's binding, worked out here without starting anything."""
    tuned_for = read_mapping(order.path)[1] if order else None
    try:
        topology, like = job_topology(node), "this one"
    except NoDriver:
        if tuned_for is None:
            raise
        topology, like = tuned_for, "those of the tuning run"
    if order and tuned_for and tuned_for.gpu_links != topology.gpu_links:
        topology, like = tuned_for, "those of the tuning run"
    if not job.is_local:
        tell(f"Each rank reads its own node when it starts. This plan takes all to be like {like}.")
    gpus = len(topology.gpus)
    slots = order.mapping.mapping if order else default_mapping(job.ranks_per_node, gpus)
    allowed = planned_cpus(topology.gpus) if like == "this one" else None
    homes: dict[int, list[int]] = {}
    for rank, slot in enumerate(slots):
        homes.setdefault(slot // gpus, []).append(rank)
    planned, warnings = [], []
    for home, ranks in homes.items():
        bindings = bind_ranks(topology, [slots[r] % gpus for r in ranks], allowed, job.visible)
        warnings += [binding.warning for binding in bindings if binding.warning]
        planned += [
            PlannedRank(
                rank=rank,
                host=job.hosts[home].name if job.hosts else None,
                **structs.asdict(structs.replace(binding, env=own_choices_kept(binding.env))),
            )
            for rank, binding in zip(ranks, bindings, strict=True)
        ]
    for warning in dict.fromkeys(warnings):
        tell(f"warning: {warning}.")
    return sorted(planned, key=lambda one: one.rank)


def _cached(node: Node, job: MpiJob, dry_run: bool) -> Order | None:
    paths = job.cache.paths()
    # With one mapping, the ranks can check it against their node, which saves a launch.
    if paths and (job.is_local or (len(paths) > 1 and job.hosts and not dry_run)):
        wanted = job.cache.path(_node_of(node, job))
        paths = [wanted] if wanted in paths else []
    return _fitting(node, job, paths[0], dry_run) if paths else None


def _fitting(node: Node, job: MpiJob, path: Path, dry_run: bool) -> Order:
    mapping, topology = read_mapping(path)
    if topology is None or job.is_local:
        found = job_topology(node) if dry_run else _node_of(node, job)
        if topology and topology.gpu_links != found.gpu_links:
            raise BadInput(f"{path} was tuned for other GPUs or links than this job's. Tune again.")
        topology = found
    gpus = len(topology.gpus)
    if not job.hosts and max(mapping.mapping) >= gpus:
        raise BadInput(
            f"{path} places ranks on several nodes of {gpus} GPUs. Name the nodes with --hostfile, "
            "or run inside a Slurm allocation."
        )
    check_fits(mapping.mapping, job.ranks, gpus, len(job.hosts) or 1, str(path))
    counts = Counter(slot // gpus for slot in mapping.mapping)
    for at, host in enumerate(job.hosts):
        if host.slots and counts[at] > host.slots:
            raise BadInput(
                f"{path} puts {counts[at]} ranks on {host.name}, which has {host.slots} slots. "
                "Tune again on nodes like these."
            )
    return Order(path, mapping, gpus)


def _node_of(node: Node, job: MpiJob) -> Topology:
    """The job's node. A login node has no GPU, so the runner is sent to look."""
    if job.is_local:
        return job_topology(node)
    with job.report_folder() as folder:
        scout = replace(job, command=("true",), image=None)
        argv, env = scout.launch([f"--report={job.ranks}:{folder}"])
        with open(os.devnull) as nothing:  # a runner would eat the job's input
            run_job(argv, os.environ | env, stdin=nothing.fileno())
        return read_reports(folder, job.ranks)[0]
