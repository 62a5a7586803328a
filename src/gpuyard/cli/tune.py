"""`gpuyard tune`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from gpuyard.cli.mpi_options import chosen_job, given_flags, mpi_options, refuse, refuse_empty
from gpuyard.cli.options import DURATION, Number, chosen_node, chosen_sim, json_option

if TYPE_CHECKING:
    from gpuyard.model.topology import Topology

_OUTPUT = click.Path(dir_okay=False, writable=True, path_type=Path)
_TRAFFIC_LIMIT_BYTES = 256 << 20


@click.command(
    "tune",
    context_settings={"allow_interspersed_args": False},
    epilog="Example: gpuyard tune --runner-bin mpirun --num-procs 8 --app-run-cmd './solver in'",
)
@mpi_options
@click.option("--mpicc", metavar="PROGRAM", help="The compiler of the program's MPI.")
@click.option("--duration", type=DURATION, help="End the captured run after this long.")
@click.option("--verify", is_flag=True, help="Then time the default against the tuned run.")
@click.option("--traffic", "traffic_file", metavar="FILE", help="Use this matrix; run nothing.")
@click.option("--topology", "topology_file", metavar="FILE", help="With --traffic: the node.")
@click.option("--nodes", type=click.IntRange(1), metavar="N", help="With --traffic: how many.")
@click.option("--mapping", "theirs", metavar="FILE", help="Score this mapping; search for none.")
@click.option(
    "--threshold",
    type=Number(0, 100),
    default=1,
    metavar="PERCENT",
    help="Keep the default order for a smaller gain than this (1).",
)
@click.option("-o", "--output", type=_OUTPUT, help="Write the mapping, for run --mapping.")
@click.option("--save-traffic", type=_OUTPUT, help="Write the traffic, for --traffic.")
@click.option("--html", type=_OUTPUT, help="Draw the traffic and the links.")
@json_option
@click.argument("argv", nargs=-1, metavar="[-- COMMAND...]", type=click.UNPROCESSED)
def command(argv: tuple[str, ...], traffic_file: str | None, **given: Any) -> None:
    """Find who talks to whom, and put those ranks on the fastest links.

    Runs the unmodified program once and caches the mapping for `gpuyard run`.
    """
    _check(traffic_file, argv, given)

    from gpuyard.flows import tune as flow
    from gpuyard.flows.capture import capture
    from gpuyard.model.mapping import default_mapping, format_mapping
    from gpuyard.node.files import read_text, write_whole
    from gpuyard.place.traffic import format_traffic, parse_traffic
    from gpuyard.views.terminal import say, show_json
    from gpuyard.views.tune import progress_on_stderr, say_captured, tuning_text

    job = chosen_job(argv) if argv or given_flags("runner_bin", "app_run_cmd") else None
    seen, spare_nodes = None, None
    if traffic_file:
        text = read_text(traffic_file, _TRAFFIC_LIMIT_BYTES)
        traffic = parse_traffic(text, traffic_file, given["num_procs"])
        topology = _topology(given["topology_file"])
        if job:
            default = default_mapping(job.ranks_per_node, len(topology.gpus))
        else:
            sizes = (traffic.ranks, len(topology.gpus), given["nodes"])
            default, spare_nodes = flow.planned_default(*sizes)
    else:
        job = job or chosen_job(argv)
        traffic, seen, topology, default = capture(job, given["mpicc"], given["duration"], say)
        say_captured(seen)
    if given["save_traffic"]:
        write_whole(given["save_traffic"], format_traffic(traffic))
    tuning, problem = flow.tune(
        traffic,
        topology,
        default,
        spare_nodes=spare_nodes,
        threshold=given["threshold"] / 100,
        theirs=given["theirs"],
        simulated=bool(chosen_sim()) and not given["topology_file"],
        progress=progress_on_stderr(),
    )
    tuning.captured = seen
    if given["output"]:
        write_whole(given["output"], format_mapping(flow.to_keep(tuning, job)))
    if job and not given["theirs"]:
        stored = job.cache.store(topology, flow.to_keep(tuning, job))
        say(f"Cached for `gpuyard run` with the same flags: {stored}")
        if tuning.nodes > 1 and not job.hosts:
            say(
                "warning: `run` and --verify can put ranks on several nodes only with --hostfile "
                "or inside a Slurm allocation."
            )
        elif given["verify"] and tuning.mapping != tuning.default:
            tuning.verified = flow.verify(job, tuning, stored, say)
        elif given["verify"]:
            say("Nothing to verify: the order is the default.")
    if given["html"]:
        from gpuyard.views.tune_page import tuning_page

        write_whole(given["html"], tuning_page(tuning, problem))
    if given["as_json"]:
        show_json(tuning)
    else:
        print(tuning_text(tuning))


def _check(traffic_file: str | None, argv: tuple[str, ...], given: dict[str, Any]) -> None:
    """Everything that can be refused before a long run is."""
    refuse_empty("sing_img", "hostfile", "traffic_file", "topology_file", "theirs")
    if not given["sing_img"]:
        refuse("needs an image", "container_args", "force")
    if not traffic_file:
        refuse("goes with --traffic: a run reads the nodes itself", "topology_file", "nodes")
    elif argv or given_flags("runner_bin", "app_run_cmd"):
        refuse("does not go with --traffic and a job", "mpicc", "duration", "nodes")
    else:
        refuse("needs a job to run", "mpicc", "duration", "verify", "hostfile", "sing_img")
        refuse("needs --runner-bin", "runner_args")
    if given["verify"]:
        refuse("does not go with --verify, which times whole runs", "duration", "theirs")
    for path in filter(None, (given["output"], given["save_traffic"], given["html"])):
        if not path.parent.is_dir():
            raise click.UsageError(f"cannot write {path}: there is no folder {path.parent}.")


def _topology(file: str | None) -> "Topology":
    from gpuyard.flows.per_rank import job_topology
    from gpuyard.model.errors import NoDriver
    from gpuyard.model.topo_matrix import parse_matrix
    from gpuyard.node.files import read_text

    try:
        return parse_matrix(read_text(file), file) if file else job_topology(chosen_node())
    except NoDriver as error:
        advice = "For another node, give its `nvidia-smi topo -m` with --topology FILE."
        raise NoDriver(f"{error}\n{advice}") from None
