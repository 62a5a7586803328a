"""Which job goes where."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from gpuyard.fitting.assign import Fit
from gpuyard.fitting.needs import Assignment
from gpuyard.fitting.workload import Workload
from gpuyard.model.layout import format_counts, name_gpus
from gpuyard.model.units import format_size
from gpuyard.ui.terminal import plain


def fit_json(fit: Fit) -> dict[str, Any]:
    """An assignment's `profile` is null on a whole GPU, and on a soft slice."""
    return {
        "gpus_used": fit.gpus_used,
        "gpus_freed": len(fit.free),
        "optimal": fit.optimal,
        "headroom": fit.headroom,
        "busy_gpus": fit.busy,
        "free_gpus": fit.free,
        "assignments": [
            {
                "name": one.workload.name,
                "replica": one.replica,
                "gpu": one.gpu,
                "profile": one.slot.profile and one.slot.profile.name,
                "memory_bytes": one.memory_bytes,
                "sms": one.sms,
                "running": one.running,
            }
            for one in fit.assignments
        ],
        "background": [
            {"name": one.name, "replicas": one.replicas, "memory_bytes": one.least_bytes}
            for one in fit.background
        ],
        "notes": fit.notes,
    }


def assignment_lines(assignments: Iterable[Assignment]) -> list[str]:
    """A line for each kind of slice on each GPU."""
    jobs: dict[tuple[int, str, int], Counter[str]] = defaultdict(Counter)
    for one in assignments:
        marks = ["lends"] * one.workload.lends + ["parks"] * one.workload.parks
        marks += ["running"] * one.running
        name = f"{one.workload.name} ({', '.join(marks)})" if marks else one.workload.name
        jobs[one.gpu, one.kind, one.memory_bytes][plain(name)] += 1
    return [
        f"  GPU {gpu:<3} {kind:<10} {format_size(memory_bytes):>9}  {format_counts(names.items())}"
        for (gpu, kind, memory_bytes), names in jobs.items()
    ]


def background_lines(workloads: Iterable[Workload]) -> list[str]:
    """Below those, a line for each."""
    return [
        f"  {'in the background':<18} {format_size(one.least_bytes):>9}  "
        + format_counts([(plain(one.name), one.replicas)])
        for one in workloads
    ]


def fit_lines(fit: Fit) -> list[str]:
    """The assignments, then the totals and the notes."""
    lines = assignment_lines(fit.assignments) + background_lines(fit.background)
    if fit.busy:
        lines.append(f"The jobs that run on {name_gpus(fit.busy)} stay, and count as use.")
    proof = "proven optimal" if fit.optimal else "the best found in time, not proven optimal"
    others = set(fit.busy) - {one.gpu for one in fit.assignments if one.running}
    lines.append(
        f"{fit.gpus_used} of {len(fit.layouts)} GPUs used ({proof}); one job per GPU would take "
        f"{len(fit.assignments) + len(others)}."
    )
    freed = f"Frees {len(fit.free)}: {name_gpus(fit.free)}" if fit.free else "Frees none"
    if fit.free and not fit.soft:
        freed += ", with MIG off"
    lines.append(f"{freed}. Sized by real memory, with {fit.headroom:.0%} headroom.")
    return lines + [f"note: {plain(note)}" for note in fit.notes]
