"""How verdicts and a device's figures look, wherever they are shown."""

import time

from gpuyard.model.gpu import Process
from gpuyard.model.reading import Reading
from gpuyard.model.units import GIB, format_duration
from gpuyard.views.terminal import plain

VERDICT_STYLES = {
    "idle": "dim",
    "starved": "yellow",
    "transfer-bound": "magenta",
    "narrow": "red",
    "memory-bound": "cyan",
    "compute-bound": "green",
    "unknown": "dim",
}


def watts(power_w: float | None) -> str:
    """`141 W`."""
    return "?" if power_w is None else f"{power_w:.0f} W"


def memory_gib(reading: Reading) -> str:
    """Used and total: `2.0/80`."""
    used, total = reading.memory_used_bytes, reading.memory_total_bytes
    if used is None or total is None:
        return "?"
    return f"{used / GIB:.{int(used < 99.5 * GIB)}f}/{total / GIB:.{int(total < 10 * GIB)}f}"


def short_name(name: str | None) -> str:
    """A GPU's name without its maker."""
    return plain(name or "?").removeprefix("NVIDIA ").removeprefix("GeForce ")


def command_of(process: Process) -> str:
    """Its command line, or why there is none."""
    return plain(process.command or "(not visible from here)")


def age_of(process: Process) -> str:
    """How long it has run."""
    return format_duration(max(0, time.time() - process.started)) if process.started else "?"
