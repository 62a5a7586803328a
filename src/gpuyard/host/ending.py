"""Ending a job so that it can save its work, and its neighbours under MPS come to no harm."""

import re
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from gpuyard.host.host import Host
from gpuyard.host.mps import terminate_clients
from gpuyard.host.process_tree import is_alive

GRACE_S = 10.0
_KILLING_S = 5.0


def signal_processes(host: Host, processes: Sequence[psutil.Process], number: int) -> None:
    """Send a signal. An MPS client that it would kill outright has its GPU work ended first."""
    processes = [process for process in processes if not _is_monitor(process)]
    terminate_clients(host, [process for process in processes if _dies_of(process, number)])
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(number)


def end_processes(
    host: Host, find: Callable[[], list[psutil.Process]], grace_s: float = GRACE_S
) -> None:
    """SIGTERM, a grace, then SIGKILL. `find` gives the processes that the job has by then."""
    known: list[psutil.Process] = []

    def alive() -> list[psutil.Process]:
        known.extend(process for process in find() if process not in known)
        return [process for process in known if is_alive(process) and not _is_monitor(process)]

    signal_processes(host, alive(), signal.SIGTERM)
    signal_processes(host, alive(), signal.SIGCONT)  # a stopped process cannot save anything
    deadline = time.monotonic() + grace_s
    while left := alive():
        if time.monotonic() > deadline + _KILLING_S:
            return  # stuck in the driver, or another user's
        if time.monotonic() > deadline:
            signal_processes(host, left, signal.SIGKILL)
        time.sleep(0.05)


def _is_monitor(process: psutil.Process) -> bool:
    """Podman's ends with its container. Killed first, it leaves that listed as running for good."""
    try:
        return bool(process.name() == "conmon")
    except psutil.Error:
        return False


def _dies_of(process: psutil.Process, number: int) -> bool:
    if number == signal.SIGCONT:
        return False
    try:
        status = Path(f"/proc/{process.pid}/status").read_text(errors="replace")
    except OSError:
        return False
    masks = re.findall(r"(?m)^Sig(?:Cgt|Ign|Blk):\s*([0-9a-f]+)", status)
    return number == signal.SIGKILL or not any(int(mask, 16) >> number - 1 & 1 for mask in masks)
