"""Whether a job may be parked, by its own wish or by the policy."""

from dataclasses import replace

from msgspec import structs

from gpuyard.driver.node import Node
from gpuyard.model.errors import BadInput, GpuyardError
from gpuyard.model.tell import Tell
from gpuyard.model.units import format_duration
from gpuyard.run.fairness.policy import Limits
from gpuyard.run.job import NEVER, Job
from gpuyard.run.parking.rules import ParkRules
from gpuyard.run.preload import built_library
from gpuyard.run.request import Background, Carved, Request

_FIRST_DRIVER = 555  # with cuCtxRecordEvent, by which the library knows that work is done


def parking_for(node: Node, job: Job, limits: Limits, tell: Tell) -> tuple[Job, ParkRules | None]:
    """The job with terms that say so, and when. A wish that cannot be met is refused."""
    by_policy = limits.idle_s if limits.parks_idle else None
    background = isinstance(job.request, Background)
    if background and job.park_after_s == NEVER:
        raise BadInput("a background job gives way by being parked. Drop --park-after never.")
    if job.park_after_s == NEVER or not (job.park_after_s or by_policy or background):
        return job, None
    try:
        if {gpu.integrated for gpu in node.gpus()} == {True}:
            raise BadInput("this GPU's memory is the host's, so parking would free none of it.")
        require_library_on_one_device(node, job.request)
    except GpuyardError as error:
        if background:
            raise type(error)(f"the job could not give way: {error}\nDrop --background.") from None
        if job.park_after_s:
            raise type(error)(f"the job cannot be parked: {error}\nDrop --park-after.") from None
        tell(f"warning: the policy parks idle jobs, but this one cannot be: {error}")
        return job, None
    binding_s = limits.idle_s if limits.parks_idle or limits.ends_idle else None
    after_s = min(job.park_after_s or NEVER, binding_s or NEVER)
    rules = ParkRules(after_s, bool(job.park_after_s) or background, background)
    # Under an idle limit, the admin wants idle room to go to anyone.
    keeps_room = bool(job.terms.project and job.park_after_s and not (background or binding_s))
    terms = structs.replace(job.terms, parks=True, background=background, keeps_room=keeps_room)
    return replace(job, terms=terms), rules


def parking_line(job: Job, rules: ParkRules) -> str:
    """What the job's user should know at its start."""
    if rules.background:
        return "It gives way whenever another job needs its room, and goes on afterwards."
    when = f"once it is idle for {format_duration(rules.after_s)}"
    if not rules.yields:
        return f"The policy parks the job {when}. --park-after never opts out."
    whose = " (the policy's limit)" if rules.after_s != job.park_after_s else ""
    other = "another replica of its file" if job.terms.keeps_room else "another job"
    return f"The job will be parked {when}{whose}, or sooner for {other}."


def require_library_on_one_device(node: Node, request: Request) -> None:
    """What both parking and lending need."""
    if isinstance(request, Carved):
        raise BadInput("a slice from --create goes with its job, so no other could use it.")
    if request.count > 1 or ("," in (request.named or "") and not request.each):
        raise BadInput("it has several GPUs.")
    if (version := node.driver_version()) and int(version.partition(".")[0]) < _FIRST_DRIVER:
        raise GpuyardError(f"that needs driver {_FIRST_DRIVER} or later, and this is {version}.")
    built_library()
