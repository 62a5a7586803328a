"""What `up` would do, and all that it checks before it changes anything."""

from dataclasses import replace
from typing import NamedTuple

from gpuyard.driver.node import Node
from gpuyard.fitting.workflow import FitInputs
from gpuyard.host.ports import listeners
from gpuyard.mig.plan.steps import Plan
from gpuyard.mig.plan.steps import plan as plan_change
from gpuyard.model.errors import BadInput
from gpuyard.model.tell import Tell
from gpuyard.run.admit import check_image
from gpuyard.run.containers.oci import image_env
from gpuyard.run.fairness.policy import limits_of
from gpuyard.run.lending.allowed import require_lendable
from gpuyard.run.parking.allowed import parking_for
from gpuyard.run.soft.daemon import require_capping_driver
from gpuyard.services.difference import (
    Difference,
    compare,
    without_finished,
    without_forgotten_options,
)
from gpuyard.services.records import Records, files_of
from gpuyard.services.replica import job_of, require_startable
from gpuyard.services.running import definitions_of
from gpuyard.services.up import (
    Start,
    Step,
    UpPlan,
    gpus_of_file,
    plan_up,
    require_ports,
    require_quota,
    starts_of,
)
from gpuyard.services.wanted import Options, Wanted, wanted_replicas

MAX_REPLICAS = 448  # in the foreground each takes two open files, of the usual 1,024


class Survey(NamedTuple):
    """The `plan` and its `starts` are for the end, once the `difference` has gone.

    `change` is the change of partitions that this takes.
    """

    inputs: FitInputs
    wanted: list[Wanted]
    difference: Difference
    plan: UpPlan
    starts: list[Start]
    change: Plan | None

    @property
    def only_step(self) -> Step | None:
        """Where nothing is taken away, the plan is carried out as it stands."""
        if self.difference.changed or self.difference.surplus:
            return None
        return Step(self.starts, self.plan.goal)


def survey(node: Node, inputs: FitInputs, options: Options, pulls: bool, tell: Tell) -> Survey:
    """If it `pulls`, images that are missing are fetched, so that they can be compared."""
    if sum(workload.replicas for workload in inputs.workloads) > MAX_REPLICAS:
        raise BadInput(f"`up` runs at most {MAX_REPLICAS} replicas of one file. Divide it.")
    if options.soft:
        require_capping_driver(node)
    if pulls and _pull(inputs):
        inputs = inputs.read_again(node)
    inputs = replace(inputs, own_only=True)
    own = [h for h in inputs.leases.all_holders if h.uid == inputs.uid and h.workload]
    own = [holder for holder in own if inputs.project.counts(holder)]
    ours = definitions_of(node.host, managed := [one for one in own if one.manager == "up"])
    wanted = wanted_replicas(inputs, options, records := Records(node.host, inputs.project.id))
    others = [holder for holder in own if holder.manager != "up"]
    difference = without_forgotten_options(compare(wanted, ours, others))
    difference = without_finished(difference, {one.key: one for one in records.every()})
    for workload in dict.fromkeys(one.workload for one in difference.to_start):
        require_startable(workload, inputs.folder)
    strangers = [holder for holder in inputs.leases.all_holders if holder not in own]
    require_ports(difference, list(ours.values()), listeners(), files_of(node.host, strangers))
    then = inputs.after([*difference.leaving, *(one for one in managed if one not in ours)])
    own_gpus = gpus_of_file(inputs)
    plan, limits = plan_up(then, options, own_gpus), limits_of(node.host, inputs.uid)
    require_quota(plan, then, limits.gpus)
    starts = starts_of(plan, difference.to_start, own_gpus)
    for job in {start.wanted.workload: start.job for start in starts}.values():
        require_lendable(node, job)
        parking_for(node, job, limits, lambda _: None)
        if pulls:
            check_image(node, job, tell, pull=False)
    change = plan_change(then.with_background, plan.goal) if plan.goal else None
    return Survey(inputs, wanted, difference, plan, starts, change)


def _pull(inputs: FitInputs) -> bool:
    """Whether the file has an image."""
    jobs = (job_of(inputs, one, 0, None) for one in inputs.workloads if one.image)
    images = {job.container[:2] for job in jobs if job.container}
    for engine, image in images:
        if engine != "apptainer":
            image_env(engine, image, pull=True)
    return bool(images)
