"""`sim job`: this process as a CUDA job, under MPS's caps if it finds a daemon."""

import os
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from gpuyard.model.caps import LEAST_SMS
from gpuyard.model.errors import GpuyardError
from gpuyard.model.gpu import Device
from gpuyard.model.units import MIB, format_size
from gpuyard.run.job_folder import JOB_FOLDER
from gpuyard.run.soft.variables import CAP, CAP_WITHOUT_MPS
from gpuyard.run.tally import Tally
from gpuyard.sim import proc, workload
from gpuyard.sim.agent import Agent, count_against_cap
from gpuyard.sim.loads import LOADS, capped, slowdown
from gpuyard.sim.state import Store

_STEPS_A_SECOND = 100  # on a whole device
_LAUNCHES_A_SECOND = 10_000
_REPORT_EVERY_S = 0.25
_CONTEXT_BYTES = 512 * MIB
_POOL = 0.75  # of the total, as JAX takes


class _Client(NamedTuple):
    daemon: str | None
    sm_share: float
    memory_bytes: int


class Memory:
    """What this process has on the simulated devices, and the load `kind` that it puts there."""

    def __init__(self, store: Store, kind: str) -> None:
        self.movable_bytes = 0
        self._store, self._kind = store, kind
        self._taken: dict[int, int] = {}  # by GPU
        self._capacity_bytes, self._rests = 0, False
        self._is_held = self._is_parked = False
        self._tally = _own_tally()

    def take(self, device: Device, memory_bytes: int, pool: bool, rests: bool) -> float:
        """Take memory and start work. Gives the slowdown against the whole device."""
        client, lowered = _client(device), self._tally.read().cap_bytes if self._tally else 0
        client = client._replace(memory_bytes=lowered or client.memory_bytes)
        # Only the preloaded library makes the cap show as the total.
        total = client.memory_bytes if "libgpuyard.so" in os.environ.get("LD_PRELOAD", "") else 0
        taken = int(_POOL * (total or device.memory_bytes or 0)) if pool else memory_bytes
        is_capped = client.daemon or os.environ.get(CAP_WITHOUT_MPS)
        others = count_against_cap(taken) if is_capped else 0
        fits = memory_bytes <= taken <= client.memory_bytes - others
        if self._tally:
            _count_allocation(self._tally, max(taken, memory_bytes), others, fits, pool)
        if is_capped and not fits:
            beside = f", of which its other processes have {format_size(others)}" if others else ""
            beside += f", of which its pool takes {format_size(taken)}" * pool
            raise GpuyardError(
                f"out of memory: the job needs {format_size(max(taken, memory_bytes))}, under a "
                f"cap of {format_size(client.memory_bytes)}{beside}."
            )
        kind = "idle" if rests else self._kind
        if client.daemon:
            Path(client.daemon, "has-had-clients").touch()
        workload.load(self._store, device, kind, taken, None, client.daemon, client.sm_share)
        self._taken[device.gpu.index], self._capacity_bytes = taken, device.memory_bytes or 0
        self.movable_bytes += max(0, taken - _CONTEXT_BYTES)
        self._rests = rests
        return slowdown(LOADS[self._kind], client.sm_share)

    def crowding(self) -> float:
        """How much the other jobs on its device slow a run of `batch`."""
        if not self._tally:
            return 1
        root, jobs = self._store.root, self._store.read().jobs
        own = next((job for job in jobs if job.pid == os.getpid()), None)
        there = [job for job in jobs if own and (job.gpu, job.gi) == (own.gpu, own.gi)]
        loads = [capped(LOADS[j.kind], j.sm_share) for j in there if proc.is_alive(root, j.pid)]
        at_once = own and own.mps
        return max(1, sum(load.sm if at_once else load.gpu_util for load in loads) / 100)

    def count_launches(self, launches: int) -> None:
        """As the library does for `batch`."""
        if self._tally:
            self._tally.write(launches=self._tally.read().launches + launches)

    def begin_work(self) -> None:
        """After a rest."""
        self._rests = False
        self.hold(False)

    def hold(self, is_held: bool) -> None:
        """Do no work while it is."""
        with self._store.edit() as state:
            self._is_held = is_held
            for job in (job for job in state.jobs if job.pid == os.getpid()):
                job.kind, job.since = self.kind_now(), time.time()

    def park(self) -> None:
        """Leave only the context on the device."""
        with self._store.edit() as state:
            self._is_parked = True
            for job in (job for job in state.jobs if job.pid == os.getpid()):
                job.kind, job.memory_bytes = "idle", min(_CONTEXT_BYTES, job.memory_bytes)

    def wake(self) -> bool:
        """False if the device has too little free."""
        with self._store.edit() as state:
            alive = [job for job in state.jobs if proc.is_alive(self._store.root, job.pid)]
            for job in (job for job in alive if job.pid == os.getpid()):
                beside = [one for one in alive if (one.gpu, one.gi) == (job.gpu, job.gi)]
                more = self._taken[job.gpu] - job.memory_bytes
                if more and sum(one.memory_bytes for one in beside) + more > self._capacity_bytes:
                    return False
                job.memory_bytes += more
                self._is_parked = False
                job.kind, job.since = self.kind_now(), time.time()
        return True

    def kind_now(self) -> str:
        """The load that it puts on its devices at this moment."""
        return "idle" if self._rests or self._is_held or self._is_parked else self._kind


def work(
    kind: str,
    duration_s: float,
    factor: float,
    memory: Memory,
    agent: Agent,
    report: Callable[[str], None] | None,
) -> None:
    """Do what takes `duration_s` on a whole device, `factor` times slower, but for pauses."""
    if kind == "idle":
        agent.rest()
        time.sleep(duration_s)
        return
    left_s = duration_s * factor
    while left_s > 0:
        agent.use_gpu()
        began, crowding = time.monotonic(), memory.crowding()
        time.sleep(min(left_s * crowding, _REPORT_EVERY_S))
        if report:
            report(f"{_STEPS_A_SECOND / factor / crowding:.2f} steps/s (simulated)")
        done_s = (time.monotonic() - began) / crowding
        memory.count_launches(round(_LAUNCHES_A_SECOND * done_s / factor))
        left_s -= done_s


def _own_tally() -> Tally | None:
    folder, has_library = os.environ.get(JOB_FOLDER), "libgpuyard.so" in os.getenv("LD_PRELOAD", "")
    tally = Tally(Path(folder)) if folder and has_library else None
    return tally if tally and tally.path.exists() else None


def _count_allocation(tally: Tally, asked: int, others: int, fits: bool, pool: bool) -> None:
    if fits:
        peak = max(tally.read().peak_bytes, asked + others)
        tally.write(peak_bytes=peak, largest_bytes=asked if pool else 0)
    else:
        tally.write(refused_bytes=asked + others)


def daemon_answers(pipes: Path) -> bool:
    """Whether a simulated MPS daemon lives in this folder."""
    try:
        return (pipes / "control").stat().st_size > 0
    except OSError:
        return False


def _client(device: Device) -> _Client:
    """As with the real driver, a process that finds no daemon runs uncapped and says nothing."""
    daemon = os.environ.get("CUDA_MPS_PIPE_DIRECTORY")
    if not daemon or not daemon_answers(Path(daemon)):
        cap = os.environ.get(CAP_WITHOUT_MPS) and os.environ.get(CAP)
        return _Client(None, 1, int(cap or device.memory_bytes or 0))
    sm_count = device.sm_count or 1
    percent = float(os.environ.get("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", 100))
    sms = max(LEAST_SMS, int(sm_count * percent / 100) // 2 * 2)
    limit = re.fullmatch(r"0=([0-9]+)M", os.environ.get("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT", ""))
    without_limit = int(os.environ.get(CAP) or device.memory_bytes or 0)
    return _Client(daemon, sms / sm_count, int(limit[1]) * MIB if limit else without_limit)
