"""A usage report on the terminal."""

from collections.abc import Iterator

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from gpuyard.ui.terminal import plain
from gpuyard.usage.accounts import UsageReport
from gpuyard.usage.views import words

_MOST_ROWS = 40
_MOST_DAYS = 31


def usage_parts(report: UsageReport) -> Iterator[RenderableType]:
    """The totals, the groups, the days, and the jobs asked for or else the most wasteful."""
    yield Text(words.title(report), style="bold")
    if report.days:
        yield words.dates(report)
    yield from words.summary(report)
    yield from words.remedies(report)
    if report.groups:
        yield ""
        yield _table(words.groups_grid(report, report.groups[:_MOST_ROWS]))
    if len(report.groups) > _MOST_ROWS:
        yield f"and {len(report.groups) - _MOST_ROWS} more (see --json, --csv or --html)"
    days = [day for day in report.days if day.gpu_hours or not report.job]
    if len(days) > 1:
        which = f"the last {_MOST_DAYS} days" if len(days) > _MOST_DAYS else "day"
        yield Text(f"\nGPU-hours by {which}", style="bold")
        yield _table(words.days_grid(report, days[-_MOST_DAYS:]))
    if report.job:
        yield ""
        yield _table(words.jobs_grid(report.jobs[-_MOST_ROWS:]))
        for job in report.jobs[-_MOST_ROWS:]:
            yield Text(f"{plain(job.id)}: {words.run_line(job)}")
    elif report.wasteful:
        yield Text("\nThe most wasteful jobs, in GPU-hours", style="bold")
        yield _table(words.jobs_grid(report.wasteful))
    yield from (f"\n{plain(note)}" for note in report.notes)


def _table(grid: words.Grid) -> Table:
    table = Table(box=None, pad_edge=False, padding=(0, 0, 0, 2))
    longest = max((len(row[0]) for row in grid.rows), default=0)
    table.add_column(grid.heads[0], min_width=min(longest, 24), overflow="fold")
    for position, head in enumerate(grid.heads[1:], 1):
        widest = max(map(len, [*head.split(), *(row[position] for row in grid.rows)]))
        table.add_column(head, justify="right", min_width=min(widest, 14), overflow="fold")
    for row in grid.rows:
        table.add_row(*map(Text, row))
    return table
