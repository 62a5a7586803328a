"""`gpuyard tune`."""

from pathlib import Path
from typing import Any

import click

from gpuyard.cli.mpi_options import chosen_job, given_flags, mpi_options, refuse, refuse_empty
from gpuyard.cli.options import TIME_LIMIT, Number, chosen_node, json_option
from gpuyard.formats.file_kinds import MAPPING, PAGE, TRAFFIC
from gpuyard.host.files import require_outputs
from gpuyard.model.errors import GpuyardError

_PASSED_ON = (
    *("topology_file", "nodes", "mpicc", "theirs", "verify", "repeat"),
    *("output", "save_traffic", "html"),
)
_OUTPUT = click.Path(dir_okay=False, writable=True, path_type=Path)


@click.command(
    "tune",
    context_settings={"allow_interspersed_args": False},
    epilog="Example: gpuyard tune --runner-bin mpirun --num-procs 8 --app-run-cmd './solver in'",
)
@mpi_options
@click.option("--mpicc", metavar="PROGRAM", help="The compiler of the program's MPI.")
@click.option("--duration", type=TIME_LIMIT, help="End the captured run after this long.")
@click.option("--verify", is_flag=True, help="Then time the default against the tuned order.")
@click.option(
    "--repeat",
    type=click.IntRange(2, 100),
    default=5,
    metavar="N",
    help="With --verify: the runs in each order (5).",
)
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

    from gpuyard.mpi.tune import TuneRequest, tune_job
    from gpuyard.mpi.tune_view import tuning_text
    from gpuyard.ui.terminal import say, show_json

    has_job = argv or given_flags("runner_bin", "app_run_cmd") or not traffic_file
    job = chosen_job(argv) if has_job else None
    request = TuneRequest(
        job=job,
        traffic_file=traffic_file,
        ranks=job.ranks if job else given["num_procs"],
        duration_s=given["duration"],
        threshold=given["threshold"] / 100,
        **{name: given[name] for name in _PASSED_ON},
    )
    tuning, unwritten = tune_job(chosen_node(), request, say)
    if given["as_json"]:
        show_json(tuning)
    else:
        print(tuning_text(tuning))
    if unwritten:
        raise GpuyardError("\n".join([*unwritten, "The result above is complete."]))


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
    else:
        refuse("goes with --verify", "repeat")
    require_outputs(
        (given["output"], MAPPING), (given["save_traffic"], TRAFFIC), (given["html"], PAGE)
    )
