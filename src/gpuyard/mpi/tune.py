"""`tune`: get a job's traffic, find its mapping, and keep the results."""

from dataclasses import dataclass
from pathlib import Path

from gpuyard.driver.node import Node
from gpuyard.formats.topo_matrix import parse_matrix
from gpuyard.host.files import read_text, write_whole
from gpuyard.model.errors import GpuyardError, NoDriver
from gpuyard.model.tell import Tell
from gpuyard.model.topology import Topology
from gpuyard.mpi.cache import digest
from gpuyard.mpi.capture.record import capture
from gpuyard.mpi.launch.job import MpiJob
from gpuyard.mpi.launch.per_rank import job_topology
from gpuyard.mpi.mapping import default_mapping, format_mapping
from gpuyard.mpi.traffic import Traffic
from gpuyard.mpi.traffic_file import format_traffic, parse_traffic
from gpuyard.mpi.tune_view import progress_on_stderr, say_captured
from gpuyard.mpi.tuning import Tuning, planned_default, to_keep, tune
from gpuyard.mpi.verify import verify

_TRAFFIC_LIMIT_BYTES = 256 << 20


@dataclass(frozen=True, kw_only=True)
class TuneRequest:
    """The options of `tune`. It has a `job`, a `traffic_file`, or both."""

    job: MpiJob | None
    traffic_file: str | None
    topology_file: str | None
    ranks: int | None
    nodes: int | None
    mpicc: str | None
    duration_s: float | None
    threshold: float
    theirs: str | None
    verify: bool
    repeat: int
    output: Path | None
    save_traffic: Path | None
    html: Path | None


def tune_job(node: Node, request: TuneRequest, tell: Tell) -> tuple[Tuning, list[str]]:
    """The result, and why any file or timing that was asked for is missing.

    A result may have taken hours, so nothing that goes wrong afterwards loses it.
    """
    job, seen, spare_nodes, failure = request.job, None, None, None
    missing: list[str] = []

    def write(path: Path, text: str) -> None:
        try:
            write_whole(path, text)
        except GpuyardError as error:
            missing.append(str(error))

    if request.traffic_file:
        text = read_text(request.traffic_file, _TRAFFIC_LIMIT_BYTES)
        traffic = parse_traffic(text, request.traffic_file, request.ranks)
        del text
        topology = _topology(node, request.topology_file)
        if job:
            default = default_mapping(job.ranks_per_node, len(topology.gpus))
        else:
            default, spare_nodes = planned_default(traffic.ranks, len(topology.gpus), request.nodes)
    else:
        assert job
        traffic, seen, topology, default, failure = capture(
            job, request.mpicc, request.duration_s, tell
        )
        say_captured(seen)
    saved = request.save_traffic
    if saved and failure is not None and saved.is_file():  # which may be of a whole run
        saved = None
    if saved:
        write(saved, format_traffic(traffic))
    if job and failure is not None:
        raise _crashed(job, traffic, failure, None if missing else saved)

    tuning, problem = tune(
        traffic,
        topology,
        default,
        spare_nodes=spare_nodes,
        threshold=request.threshold,
        theirs=request.theirs,
        simulated=node.host.simulated and not request.topology_file,
        progress=progress_on_stderr(),
    )
    tuning.captured = seen
    if request.output:
        write(request.output, format_mapping(to_keep(tuning, job)))
    if job and not request.theirs:
        try:
            _cache_and_verify(job, topology, tuning, request, tell)
        except GpuyardError as error:
            missing.append(f"nothing was verified: {error}")
    if request.html:
        from gpuyard.mpi.tune_page import tuning_page

        write(request.html, tuning_page(tuning, problem))
    return tuning, missing


def _crashed(job: MpiJob, traffic: Traffic, code: int, saved: Path | None) -> GpuyardError:
    """What a job sent before it failed may be only its start-up, so the user must vouch for it."""
    problem = f"the job ended with exit code {code}, so no mapping was made and none was replaced."
    if saved is None:
        saved = job.cache_dir / f"partial-traffic-{digest(job.command, job.ranks)}.txt"
        try:
            write_whole(saved, format_traffic(traffic))
        except GpuyardError as error:
            return GpuyardError(f"{problem}\nIts traffic is lost too: {error}")
    return GpuyardError(
        f"{problem}\nIf it ran long enough to be typical, add --traffic {saved} to the same flags."
    )


def _cache_and_verify(
    job: MpiJob, topology: Topology, tuning: Tuning, request: TuneRequest, tell: Tell
) -> None:
    try:
        stored = job.cache.store(topology, to_keep(tuning, job))
    except GpuyardError as error:
        if request.verify:
            raise
        tell(f"warning: the mapping is not cached: {error} Or give it to `run` with --mapping.")
        return
    tell(f"Cached for `gpuyard run` with the same flags: {stored}")
    if tuning.nodes > 1 and not job.hosts:
        tell(
            "warning: `run` and --verify can put ranks on several nodes only with --hostfile "
            "or inside a Slurm allocation."
        )
    elif request.verify and tuning.mapping != tuning.default:
        nodes = [slot // tuning.gpus_per_node for slot in tuning.mapping]
        tuning.verified = verify(job, stored, nodes, request.repeat, tell)
    elif request.verify:
        tell("Nothing to verify: the order is the default.")


def _topology(node: Node, file: str | None) -> Topology:
    try:
        return parse_matrix(read_text(file), file) if file else job_topology(node)
    except NoDriver as error:
        advice = "For another node, give its `nvidia-smi topo -m` with --topology FILE."
        raise NoDriver(f"{error}\n{advice}") from None
