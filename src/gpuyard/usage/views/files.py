"""A usage report for other programs: CSV for a spreadsheet, and workloads for `fit`."""

import csv
import io
from collections.abc import Iterable
from datetime import datetime

from gpuyard.ui.terminal import plain
from gpuyard.usage.accounts import JobUsage, Usage, UsageReport

_STARTS_A_FORMULA = tuple("=+-@\uff1d\uff0b\uff0d\uff20")  # also in full width
_TIMES = ("started", "ended")


def csv_text(report: UsageReport) -> str:
    """A row for each group, with the fields of its JSON. What is unknown is empty."""
    names = (JobUsage if report.by == "job" else Usage).__struct_fields__
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow([*names, "simulated", "partial"])
    for group in report.groups:
        cells = [_cell(name, getattr(group, name)) for name in names]
        writer.writerow([*cells, str(report.simulated).lower(), str(report.partial).lower()])
    return text.getvalue()


def _cell(name: str, value: str | float | tuple[str, ...] | None) -> str | float | None:
    if isinstance(value, int | float) and name in _TIMES:
        return datetime.fromtimestamp(value).isoformat(" ", "seconds")
    if isinstance(value, str | tuple):
        text = plain(value if isinstance(value, str) else " ".join(value))
        # In many countries a spreadsheet starts a new cell at each semicolon.
        return ";".join(map(_never_a_formula, text.split(";")))
    return value


def _never_a_formula(text: str) -> str:
    return f"'{text}" if text.lstrip(' "').startswith(_STARTS_A_FORMULA) else text


def workloads_text(workloads: Iterable[dict[str, object]]) -> str:
    """A file for `gpuyard fit`."""
    import yaml

    document = {"version": "v1", "workloads": list(workloads)}
    return yaml.safe_dump(document, sort_keys=False, default_flow_style=None, width=200)
