"""Whether a job can lend, and what the users of lenders and background jobs should know."""

from collections.abc import Iterator

from gpuyard.driver.node import Node
from gpuyard.model.errors import BadInput, GpuyardError
from gpuyard.model.lease import Terms
from gpuyard.run.company import Company
from gpuyard.run.job import Job
from gpuyard.run.lending.turns import lenders_on
from gpuyard.run.parking.allowed import require_library_on_one_device
from gpuyard.run.request import Background, Grant


def require_lendable(node: Node, job: Job) -> None:
    """Refuse a wish to lend that cannot be met."""
    if not job.terms.lends:
        return
    if isinstance(job.request, Background):
        raise BadInput("--lend does not go with a background job, which has nothing to lend.")
    try:
        require_library_on_one_device(node, job.request)
    except GpuyardError as error:
        raise type(error)(f"the job cannot lend: {error}\nDrop --lend.") from None


def lending_lines(grant: Grant, terms: Terms, company: Company) -> Iterator[str]:
    """At the job's start, beside the `company` that it finds."""
    if grant.background and (lenders := lenders_on(company)):
        yield f"It borrows the idle time of {'; '.join(map(str, lenders))}"
    if grant.awaits_turn and grant.background and not terms.project:
        yield "Other background jobs have the room now, so it takes turns with them."
    elif grant.awaits_turn:
        yield "Others have the room now, so it starts parked, and takes turns with them."
    if terms.lends:
        yield "Background jobs may use its idle time, and the memory that it leaves."
    if grant.soft and grant.background:
        yield (
            "warning: it runs under MPS with your soft slices on that device, so a GPU fault in "
            "one of them ends them all."
        )
    elif grant.soft and terms.lends:
        yield (
            "warning: your own background jobs join it under MPS, so a GPU fault in one of them "
            "would end this job too. Those of other users cannot."
        )
