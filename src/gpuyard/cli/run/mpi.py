"""`run` for an MPI job, and for one rank of one."""

import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click

from gpuyard.cli.mpi_options import chosen_job
from gpuyard.cli.options import chosen_node, chosen_sim
from gpuyard.host.affinity import bind
from gpuyard.host.job import replace_with
from gpuyard.ui.terminal import say


def run_mpi(argv: tuple[str, ...], given: dict[str, Any]) -> None:
    """Become the runner, with the ranks in their tuned order."""
    from gpuyard.mpi.launch.order import choose_order, launch_in_order, plan_ranks
    from gpuyard.mpi.launch.view import rank_lines
    from gpuyard.run.view import show_command

    job, node = chosen_job(argv), chosen_node()
    order = choose_order(node, job, given["mapping"], given["dry_run"], say)
    launch, env = launch_in_order(job, order, given["mps"])
    if not given["dry_run"]:
        node.release()
        replace_with(launch, os.environ | env)
    ranks = plan_ranks(node, job, order, say)
    show_command(launch, env, rank_lines(ranks), {"ranks": ranks}, bool(job.sim), given["as_json"])


def run_rank(argv: tuple[str, ...], given: dict[str, Any]) -> None:
    """Become one rank, bound to its GPU, CPUs and NIC."""
    if not argv:
        raise click.UsageError("Give the rank's command after --.")

    from gpuyard.mpi.launch.per_rank import Capture, prepare_rank

    ranks, _, folder = (given["report"] or "").partition(":")
    launch, env, binding = prepare_rank(
        chosen_node(),
        argv,
        launcher=given["launcher"],
        mapping=given["mapping"],
        visible=given["visible"],
        image=given["sing_img"],
        container_args=given["container_args"],
        force=given["force"],
        capture=Capture(Path(folder), given["preload"], int(ranks)) if folder else None,
        warn=lambda message: say(f"warning: {message}."),
    )
    if sim := chosen_sim():
        env["GPUYARD_SIM"] = sim
    with ExitStack() as kept:
        if given["mps"]:
            from gpuyard.mpi.launch.shared_gpus import under_mps

            env = kept.enter_context(under_mps(chosen_node(), env, given["dry_run"]))
        if not given["dry_run"]:
            bind(binding.cpus, binding.numa)
            replace_with(launch, os.environ | env)
    from gpuyard.run.view import show_command

    more = {"gpu": binding.gpu, "cpus": binding.cpus, "numa": binding.numa, "nic": binding.nic}
    lines = [f"GPU {binding.gpu}, CPUs {list(binding.cpus)}, NIC {binding.nic or 'none'}"]
    show_command(launch, env, lines, more, bool(sim), given["as_json"])
