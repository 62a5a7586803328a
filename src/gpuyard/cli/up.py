"""`gpuyard up`."""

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

    from gpuyard.fitting.workflow import read_inputs
    from gpuyard.mig.apply.change import preview
    from gpuyard.mig.plan_view import plan_json, plan_view
    from gpuyard.services.replica import claimed, require_startable
    from gpuyard.services.supervise import keep_up
    from gpuyard.services.up import jobs_of, plan_up, require_quota, start_json, start_line

    node = chosen_node()
    inputs = read_inputs(node, file)
    plan = plan_up(inputs, soft, headroom / 100, keep_whole)
    jobs = [replace(job, numbers=numbers) for job in jobs_of(plan, inputs, sim_for_jobs())]
    to_start = {job.terms.workload for job in jobs}
    for workload in (one for one in inputs.workloads if one.name in to_start):
        require_startable(workload, inputs.folder)
    require_quota(node, plan, inputs)
    if not dry_run:  # what another `up` is starting at this moment is left to it
        jobs = [ours for job in jobs if (ours := claimed(node.host, job))]
        for job in jobs:
            click.get_current_context().with_resource(job.claims[0])
    change = preview(node, plan.goal)[0] if plan.goal else None
    if how["as_json"]:
        steps = plan_json(change)["steps"] if change else []
        show_json(
            {
                "simulated": node.host.simulated,
                "steps": steps,
                "replicas": list(map(start_json, jobs)),
            }
        )
        return
    show_lines([host_label(node.host), *plan.lines])
    if change and change.steps:
        show(plan_view(change))
    if not jobs:
        say("Every replica runs already.")
    elif dry_run:
        show_lines(["", *map(start_line, jobs)])
    else:
        if plan.goal and change and change.steps:
            run_change(changeable_node(), plan.goal, reset=True, adopts=True, **how)
        click.get_current_context().exit(keep_up(node, jobs, say))
