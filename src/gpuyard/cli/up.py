"""`gpuyard up`."""

import os
from dataclasses import replace
from typing import Any

import click

from gpuyard.cli.mig.changing import change_options, changeable_node, run_change
from gpuyard.cli.options import chosen_node, fitting_options, sim_for_jobs
from gpuyard.ui.terminal import host_label, say, show, show_json, show_lines


@click.command("up", epilog="Example: gpuyard up workloads.yaml --soft")
@click.argument("file")
@fitting_options
@click.option("--numbers", is_flag=True, help="Name devices by number, never by UUID (vLLM).")
@click.option("--dry-run", is_flag=True, help="Show the plan, the change and the commands.")
@change_options
def command(
    file: str, soft: bool, keep_whole: int, headroom: int, numbers: bool, dry_run: bool, **how: Any
) -> None:
    """Plan the workloads of FILE, partition if need be, and run the replicas that are missing.

    It stays in the foreground, and Ctrl-C stops what it has started. A change of MIG needs root,
    and follows the rules of `mig apply`.
    """
    if how["as_json"] and not dry_run:
        raise click.UsageError("--json goes with --dry-run.")

    from gpuyard.fitting.workflow import read_situation
    from gpuyard.mig.apply.change import preview
    from gpuyard.mig.plan_view import plan_json, plan_view
    from gpuyard.services.replica import require_startable
    from gpuyard.services.supervise import keep_up
    from gpuyard.services.up import plan_up, runs_of, start_json, start_line

    node = chosen_node()
    situation = read_situation(node, file)
    plan = plan_up(situation, soft, headroom / 100, keep_whole)
    for workload in dict.fromkeys(one.workload for one in plan.missing):
        require_startable(workload, situation.folder)
    runs = [replace(run, numbers=numbers) for run in runs_of(plan, situation, sim_for_jobs())]
    change = preview(node, plan.goal)[0] if plan.goal else None
    if how["as_json"]:
        steps = plan_json(change)["steps"] if change else []
        show_json(
            {
                "simulated": node.host.simulated,
                "steps": steps,
                "replicas": list(map(start_json, runs)),
            }
        )
        return
    show_lines([host_label(node.host), *plan.lines])
    if change and change.steps:
        show(plan_view(change))
    if not runs:
        say("Every replica runs already.")
    elif dry_run:
        show_lines(["", *map(start_line, runs)])
    else:
        if plan.goal and change and change.steps:
            run_change(changeable_node(), plan.goal, reset=True, adopts=True, **how)
        os.chdir(situation.folder)
        click.get_current_context().exit(keep_up(node, runs, say))
