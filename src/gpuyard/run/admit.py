"""Letting a job in: its user's limits, the checks that need no device, and then its leases."""

import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

from msgspec.structs import replace

from gpuyard.driver.node import Node
from gpuyard.host.caller import become_caller, caller_uid
from gpuyard.host.job import require_program
from gpuyard.host.leases import Lease
from gpuyard.model.errors import BadInput
from gpuyard.model.gpu import Gpu
from gpuyard.model.tell import Tell
from gpuyard.model.units import format_duration
from gpuyard.run.acquire import acquire
from gpuyard.run.containers.image import require_compatible
from gpuyard.run.create import remove_carved
from gpuyard.run.fairness.policy import Limits, limits_of
from gpuyard.run.job import Job
from gpuyard.run.lending.allowed import require_lendable
from gpuyard.run.offers import NotInLayout, offers_for
from gpuyard.run.parking.allowed import parking_for
from gpuyard.run.parking.rules import ParkRules
from gpuyard.run.request import Background, Carved, Grant, Soft
from gpuyard.run.tmux import warn_of_tmux


class Admission(NamedTuple):
    """One process's devices, and what binds it there. `deadline` is a monotonic time."""

    grant: Grant
    lease: Lease
    limits: Limits
    deadline: float
    parking: ParkRules | None


@contextmanager
def admitted(
    node: Node, job: Job, tell: Tell, on_wait: Callable[[], None] = lambda: None
) -> Iterator[list[Admission]]:
    """This process holds the leases until the body ends, or until it launches their jobs."""
    limits = limits_for(node, job)
    if isinstance(job.request, Soft | Background) and job.engine != "docker":
        become_caller()  # the MPS daemon and its files are the job's user's
    if job.container:
        check_image(node, job, tell, pull=True)
    else:
        require_program(job.argv[0], job.folder, job.env.get("PATH"))
    require_lendable(node, job)
    job, parking = parking_for(node, job, limits, tell)
    warn_of_tmux(job.argv, tell)
    taken = acquire(node, job, limits.gpus, tell, on_wait)
    deadline = time.monotonic() + (limits.time_s or math.inf)
    with ExitStack() as undo, ExitStack() as leases:
        if isinstance(job.request, Carved):
            undo.callback(remove_carved, node, tell)
        for _, lease in taken:
            leases.enter_context(lease)
            if limits.time_s:
                lease.terms = replace(lease.terms, ends=round(time.time() + limits.time_s, 3))
                lease.name(lease.uid, lease.terms.starter or 0)
        yield [Admission(grant, lease, limits, deadline, parking) for grant, lease in taken]
        undo.pop_all()


def limits_for(node: Node, job: Job) -> Limits:
    """The policy's, with the job's own time if it gives one."""
    limits = limits_of(node.host, caller_uid())
    if job.time_s and limits.time_s and job.time_s > limits.time_s:
        raise BadInput(
            f"--time is over the policy's limit for you, {format_duration(limits.time_s)}. "
            "Ask for less, or ask the admin."
        )
    quota = None if isinstance(job.request, Background) else limits.gpus
    return replace(limits, gpus=quota, time_s=job.time_s or limits.time_s)


def check_image(node: Node, job: Job, tell: Tell, pull: bool) -> None:
    """Refuse a container whose CUDA does not run on the GPUs that the job may get."""
    if job.container:
        gpus: Sequence[Gpu] = node.gpus()
        if not isinstance(job.request, Carved):
            with suppress(NotInLayout):  # that is for the choice to say
                gpus = [offer.device.gpu for offer in offers_for(job.request, gpus, os.environ)]
        for warning in require_compatible(node, job.container, gpus, force=job.force, pull=pull):
            tell(f"warning: {warning}.")
