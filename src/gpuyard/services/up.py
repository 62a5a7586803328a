"""`up`: which replicas are missing, the change that they need, and how each starts."""

import shlex
from dataclasses import dataclass
from typing import Any

from gpuyard.driver.node import Node
from gpuyard.fitting.background import never_placed, require_background_placed
from gpuyard.fitting.needs import Assignment
from gpuyard.fitting.view import assignment_lines, background_lines, fit_lines
from gpuyard.fitting.workflow import FitInputs
from gpuyard.host.caller import caller_uid
from gpuyard.host.leases import read_leases
from gpuyard.mig.config.config_goal import layouts_goal
from gpuyard.mig.plan.steps import Goal
from gpuyard.model.caps import soft_capacity_bytes
from gpuyard.model.gpu import Device, usable_devices
from gpuyard.run.fairness.policy import limits_of
from gpuyard.run.fairness.quota import Quota
from gpuyard.run.job import Job
from gpuyard.run.request import Soft
from gpuyard.services.replica import background_request, by_replica, job_of, name_of, request_for
from gpuyard.ui.terminal import plain


@dataclass(frozen=True)
class UpPlan:
    """The replicas to start, the change that they need first, and all that in words."""

    missing: list[Assignment]
    goal: Goal | None
    lines: list[str]


def plan_up(inputs: FitInputs, soft: bool, headroom: float, keep_whole: int) -> UpPlan:
    """Slices that exist are used as they are. Else only the GPUs that get replicas are changed."""
    present = None if soft else inputs.without_a_change(headroom)
    sizes = list(map(soft_capacity_bytes, usable_devices(inputs.gpus)))
    if present is not None and not any(never_placed(one, sizes) for one in inputs.background):
        every = sorted([*inputs.running, *present], key=lambda one: one.gpu)
        return UpPlan(present, None, assignment_lines(every) + background_lines(inputs.background))
    plan = inputs.fit(soft, headroom, keep_whole)
    require_background_placed(plan, inputs.gpus)
    missing = [one for one in plan.assignments if not one.running]
    if soft:
        return UpPlan(missing, None, fit_lines(plan))
    layouts = {one.gpu: plan.layouts[one.gpu] for one in missing}
    lines = assignment_lines(plan.assignments) + background_lines(plan.background)
    lines += [f"note: {plain(note)}" for note in plan.notes]
    return UpPlan(missing, layouts_goal(layouts), lines)


def require_quota(node: Node, plan: UpPlan, inputs: FitInputs) -> None:
    """Before any change, since a replica that is refused would stop all the others."""
    uid, more = caller_uid(), 0.0
    quota = Quota(read_leases(node.host), inputs.gpus, uid, limits_of(node.host, uid).gpus)
    for gpu in inputs.gpus:
        here = [one for one in plan.missing if one.gpu == gpu.index]
        if slices := sum(one.slot.profile.slices for one in here if one.slot.profile):
            more += slices / max((profile.slices for profile in gpu.profiles), default=7)
        else:
            more += quota.added_on(Device(gpu), [one.caps for one in here])
    if more:
        quota.require_room_for(more, "the replicas to start")


def jobs_of(plan: UpPlan, inputs: FitInputs, sim: str | None) -> list[Job]:
    """In the order of the file, those in the background last.

    A slice that is yet to be made is asked for by its profile.
    """
    order = {workload.name: number for number, workload in enumerate(inputs.workloads)}
    missing = sorted(plan.missing, key=lambda one: (order[one.workload.name], one.replica))
    starts = [(one[0].workload, one[0].replica, request_for(one)) for one in by_replica(missing)]
    starts += [
        (workload, number, background_request(workload))
        for workload in inputs.background
        for number in range(workload.replicas)
        if (workload.name, number) not in inputs.leased_replicas
    ]
    return [job_of(*start, inputs.folder, sim) for start in starts]


def start_json(job: Job) -> dict[str, Any]:
    """How a replica would start."""
    return {
        "name": job.terms.workload,
        "replica": job.terms.replica,
        "on": _where(job),
        "image": job.container.image if job.container else None,
        "argv": job.argv,
        "env": job.env,
    }


def start_line(job: Job) -> str:
    """The same, without the variables: they may hold secrets."""
    image = f" in {job.container.image}" if job.container else ""
    return plain(f"{name_of(job)} on {_where(job)}{image}: {shlex.join(job.argv)}")


def _where(job: Job) -> str:
    request = job.request
    return f"{request} on GPU {request.named}" if isinstance(request, Soft) else str(request)
