"""The queue as tables."""

from collections.abc import Iterator
from typing import Any

from gpuyard.model.units import counted, format_duration, format_size
from gpuyard.ui.terminal import aligned, plain

_UNLEASED = "Unleased, so outside any limit"
_NOTES = {"stopped": " (stopped)", "over_quota": " (over quota)", "stuck": " (too few usable)"}


def queue_lines(state: dict[str, Any], now: float) -> Iterator[str]:
    """`queue_json` as tables."""

    def span(seconds: float | None) -> str:
        return "?" if seconds is None else format_duration(max(0, seconds))

    def ago(then: float | None) -> str:
        return span(None if then is None else now - then)

    def who(row: dict[str, Any]) -> tuple[str, str]:
        return row["user"] or "?", str(row["pid"] or "?")

    holders = [
        (
            ",".join(row["devices"]),
            *who(row),
            ago(row["since"]),
            "-" if row["ends"] is None else span(row["ends"] - now),
            "-" if row["idle_s"] == 0 else span(row["idle_s"]),
            _share(row),
            row["command"] or "?",
        )
        for row in state["holders"]
    ]
    waiting = [
        (
            str(row["position"]),
            *who(row),
            ago(row["since"]),
            (row["wants"] or "?") + next((note for key, note in _NOTES.items() if row[key]), ""),
            row["command"] or "?",
        )
        for row in state["waiting"]
    ]
    others = [
        (
            row["device"],
            *who(row),
            ago(row["since"]),
            "?" if row["memory_bytes"] is None else format_size(row["memory_bytes"]),
            row["command"] or "?",
        )
        for row in state["unleased"]
    ]
    failed = [
        (f"{row['workload']}/{row['replica']}", ago(row["ended"]), row["why"], row["file"])
        for row in state.get("failed", ())
    ]
    for title, heads, rows in (
        ("Holding", ("DEVICE", "USER", "PID", "FOR", "LEFT", "IDLE", "SHARE", "COMMAND"), holders),
        ("Waiting", ("PLACE", "USER", "PID", "FOR", "WANTS", "COMMAND"), waiting),
        (_UNLEASED, ("DEVICE", "USER", "PID", "FOR", "MEMORY", "COMMAND"), others),
        ("Your replicas that have failed", ("REPLICA", "AGO", "IT", "FILE"), failed),
    ):
        if rows:
            yield from ("", f"{title}:", *aligned([heads, *([*map(plain, row)] for row in rows)]))
    if not (holders or waiting or others):
        yield "Nobody holds a device, and nobody waits."


def _share(row: dict[str, Any]) -> str:
    parts = [f"{row['workload']}/{row['replica']}"] if row["workload"] else []
    if row["memory_bytes"]:
        parts.append(format_size(row["memory_bytes"]))
    if row["sms"]:
        parts.append(f"{row['sms']} SMs")
    held = ", ".join(parts) or "all"
    marks = [mark for mark in ("background", "lends") if row[mark]]
    marks += [] if row["state"] == "running" else [row["state"]]
    marks += [] if row["phase"] in (None, "ready") else [row["phase"]]
    marks += [counted(row["restarts"], "restart")] if row["restarts"] else []
    return f"{held} ({', '.join(marks)})" if marks else held
