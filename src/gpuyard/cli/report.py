"""`gpuyard report`."""

import time
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

import click

from gpuyard.cli.options import INTERVAL, json_option, sizing_options
from gpuyard.model.errors import GpuyardError
from gpuyard.node.files import write_whole
from gpuyard.views.terminal import say, show, show_json

if TYPE_CHECKING:
    from gpuyard.observe.usage import Grouping, Period

_WEEK_S = 7 * 86400


@click.command(
    "report",
    epilog="\b\nExample: gpuyard report before.jsonl after.jsonl\n"
    "Example: gpuyard report --prometheus http://localhost:9090 --since 7d --by namespace",
)
@click.argument("paths", nargs=-1, metavar="[FILE [FILE] | DIR]")
@click.option("--prometheus", "url", metavar="URL", help="Report on the fleet that it scrapes.")
@click.option("--since", type=INTERVAL, help="How far back. [default: 7d; all of a DIR]")
@click.option(
    "--by",
    type=click.Choice(["user", "node", "namespace", "job"], case_sensitive=False),
    help="What to add up by. [default: node; user for a DIR]",
)
@click.option("--workloads", metavar="FILE", help="Write the right-sized jobs, for `fit`.")
@click.option("--timeout", type=INTERVAL, default="60s", show_default=True, help="For each query.")
@sizing_options
@click.option("--html", metavar="FILE", help="Write one self-contained page too.")
@json_option
def command(
    paths: tuple[str, ...],
    url: str | None,
    since: float | None,
    by: "Grouping | None",
    workloads: str | None,
    timeout: float,
    max_slowdown: float,
    mem: int | None,
    html: str | None,
    as_json: bool,
) -> None:
    """Explain a recording or log, compare two, or add up who held GPUs and used how much.

    FILE is from `profile -o`, `dcgmi dmon` or `nvidia-smi --query-gpu --format=csv`. DIR is from
    `serve --record`.
    """
    is_history = len(paths) == 1 and Path(paths[0]).is_dir()
    if bool(url) == bool(paths) or len(paths) > 2:
        raise click.UsageError("Give one FILE, two to compare, a DIR, or --prometheus URL.")
    if any(
        Path(out).resolve() == Path(p).resolve() for out in (html, workloads) if out for p in paths
    ):
        raise click.UsageError("The output would overwrite the input. Choose another name.")
    if not (url or is_history):
        if since or by or workloads:
            raise click.UsageError("--since, --by and --workloads go with a DIR or --prometheus.")
        _runs(paths, max_slowdown, mem, html, as_json)
        return
    if mem:
        raise click.UsageError("--mem is for one job's recording.")
    if url:
        from gpuyard.cluster.fleet import read_fleet
        from gpuyard.cluster.prometheus import Prometheus

        with closing(Prometheus(url, timeout)) as server:
            period = read_fleet(server, since or _WEEK_S, time.time(), say)
    else:
        from gpuyard.observe.past import read_history

        period = read_history(Path(paths[0]), time.time() - since if since else 0)
    _usage(period, by or ("node" if url else "user"), max_slowdown, workloads, html, as_json)


def _runs(
    paths: tuple[str, ...], max_slowdown: float, mem: int | None, html: str | None, as_json: bool
) -> None:
    from gpuyard.flows.report import load_run
    from gpuyard.observe.analysis import analyse
    from gpuyard.observe.comparison import compare
    from gpuyard.views.report import comparison_parts, report_parts

    runs = [load_run(path) for path in paths]
    reports = [analyse(run, max_slowdown, mem) for run in runs]
    comparison = compare(*reports) if len(reports) == 2 else None
    if html:
        from gpuyard.views.report_page import report_page

        write_whole(html, report_page(runs, reports, comparison.conclusion if comparison else ()))
    if as_json:
        show_json(comparison or reports[0])
    else:
        show(*(comparison_parts(paths, comparison) if comparison else report_parts(reports[0])))


def _usage(
    period: "Period",
    by: "Grouping",
    max_slowdown: float,
    workloads: str | None,
    html: str | None,
    as_json: bool,
) -> None:
    from gpuyard.observe.usage import jobs_of, summarise, workloads_of
    from gpuyard.views.usage import usage_page, usage_parts, workloads_text

    jobs = jobs_of(period.holdings, max_slowdown)
    report = summarise(period, jobs, by)
    if html:
        write_whole(html, usage_page(report))
    if as_json:
        show_json(report)
    else:
        show(*usage_parts(report))
    if workloads:
        if not any(job.recommended for job in jobs):
            raise GpuyardError(f"no job would fit a smaller slice, so {workloads} was not written.")
        write_whole(workloads, workloads_text(workloads_of(jobs, period.hours)))
