"""`report FILE`: one recording or log explained, or two compared."""

from msgspec.structs import replace

from gpuyard.host.files import write_whole
from gpuyard.profile.analysis import analyse
from gpuyard.profile.comparison import compare
from gpuyard.profile.load import load_run
from gpuyard.profile.merge import load_job
from gpuyard.profile.recording.rank_files import files_of_job
from gpuyard.profile.recording.series import Run
from gpuyard.profile.view import comparison_parts, report_parts
from gpuyard.ui.terminal import show, show_json


def report_runs(
    paths: tuple[str, ...], max_slowdown: float, mem: int | None, html: str | None, as_json: bool
) -> None:
    """Show the report, and write its page to `html`."""
    job = files_of_job(paths)
    loaded = [load_job(*job)] if job else [_load(path) for path in paths]
    runs, reports = [run for run, _ in loaded], []
    for run, notes in loaded:
        report = analyse(run, max_slowdown, mem)
        reports.append(replace(report, notes=(*notes, *report.notes)))
    comparison = compare(*reports) if len(reports) == 2 else None
    if html:
        from gpuyard.profile.page import report_page

        write_whole(html, report_page(runs, reports, comparison))
    if as_json:
        show_json(comparison or reports[0])
    else:
        show(*(comparison_parts(paths, comparison) if comparison else report_parts(reports[0])))


def _load(path: str) -> tuple[Run, tuple[str, ...]]:
    """A file, or the job whose ranks recorded beside it; and notes."""
    job = files_of_job((path,))
    return load_job(*job) if job else (load_run(path), ())
