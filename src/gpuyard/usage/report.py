"""`report DIR` and `report --prometheus`: who held the GPUs, and how much they used."""

from contextlib import closing
from typing import NamedTuple

from gpuyard.host.files import write_whole
from gpuyard.model.errors import GpuyardError
from gpuyard.model.tell import Tell
from gpuyard.ui.terminal import show, show_json
from gpuyard.usage.accounts import Grouping, summarise
from gpuyard.usage.billing import at_least_their_work
from gpuyard.usage.jobs import jobs_of, workloads_of
from gpuyard.usage.period import Period, Span
from gpuyard.usage.views.files import csv_text, workloads_text
from gpuyard.usage.views.page import usage_page
from gpuyard.usage.views.terminal import usage_parts

_WEEK_S = 7 * 86400


class Outputs(NamedTuple):
    """The files to write: the page, the groups, and the right-sized jobs."""

    html: str | None
    csv: str | None
    workloads: str | None


def report_usage(
    period: Period,
    outputs: Outputs,
    *,
    by: Grouping,
    max_slowdown: float,
    price: float | None,
    job: str | None,
    as_json: bool,
) -> None:
    """Show the report, and write its files."""
    period = period._replace(holdings=at_least_their_work(period.holdings))
    jobs = jobs_of(period.holdings, max_slowdown, price, job)
    report = summarise(period, jobs, by, price, job)
    if outputs.html:
        write_whole(outputs.html, usage_page(report))
    if outputs.csv:
        write_whole(outputs.csv, csv_text(report))
    if as_json:
        show_json(report)
    else:
        show(*usage_parts(report))
    if workloads := outputs.workloads:
        if not any(one.recommended for one in jobs):
            raise GpuyardError(f"no job would fit a smaller slice, so {workloads} was not written.")
        write_whole(workloads, workloads_text(workloads_of(jobs, period.hours)))


def fleet_period(
    url: str, timeout_s: float, span: Span, now: float, tell: Tell, config_file: str | None = None
) -> Period:
    """A span of the fleet that a Prometheus server scrapes. One with no start is a week long."""
    from gpuyard.usage.fleet import read_fleet
    from gpuyard.usage.prometheus import Prometheus

    until = min(span.until, now)
    since = max(0, span.since) if span.since else until - _WEEK_S
    with closing(Prometheus(url, timeout_s, config_file)) as server:
        return read_fleet(server, Span(since, until), tell)
