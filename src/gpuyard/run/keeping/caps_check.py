"""Checking a soft slice from outside: its daemon, and what MPS does not count for a whole job."""

from collections.abc import Set
from pathlib import Path

from gpuyard.host import mps
from gpuyard.host.host import Host
from gpuyard.model.caps import Caps
from gpuyard.model.gpu import Device
from gpuyard.model.units import format_size
from gpuyard.run.keeping.kept_job import KeptJob

_OVER_BY = 1.02


class CapsCheck:
    """Call it every few seconds. `pipes` is the MPS daemon's folder."""

    def __init__(self, host: Host, caps: Caps, pipes: Path, grace_s: float) -> None:
        self._host, self._caps, self._pipes, self._grace_s = host, caps, pipes, grace_s
        self._servers: set[int] = set()
        self._missed = False
        self._capped: set[int] = set()
        self._doubted: set[int] = set()

    def __call__(self, job: KeptJob, device: Device, pids: Set[int]) -> None:
        """`pids` are the job's processes on `device`."""
        self._check_server(job, device)
        if uncapped := self._uncapped(pids):
            job.tell(
                f"ending the job: its pid {min(uncapped)} uses the GPU outside MPS, and so "
                f"uncapped. The daemon has died, or the process was started without {mps.PIPES}."
            )
            job.end(1, self._grace_s)
        elif len(pids) > 1:
            self._check_sum(job, device, pids)

    def _check_server(self, job: KeptJob, device: Device) -> None:
        """The driver's list is at hand, so the daemon is asked only if its server is not on it."""
        missed_before, self._missed = self._missed, False
        if any(process.pid in self._servers for process in device.processes or ()):
            return
        found = mps.servers(self._host, self._pipes)
        if found is not None and not (self._servers and self._servers.isdisjoint(found)):
            self._servers = set(found)
            return
        # Twice, since the daemon can drop our command while another program gives it one.
        self._missed = True
        if missed_before:
            job.tell_once(
                "server",
                f"warning: MPS has died on device {device.label}, and the job's CUDA contexts "
                "with it. Start the job again.",
            )
            self._servers = set(found or ())

    def _uncapped(self, pids: Set[int]) -> set[int]:
        if pids - self._capped:
            self._capped.update(mps.clients(self._host, self._pipes) or ())
        # Twice, since a process that is just ending has left the daemon before the driver's list.
        before, self._doubted = self._doubted, set(pids - self._capped)
        return before & self._doubted

    def _check_sum(self, job: KeptJob, device: Device, pids: Set[int]) -> None:
        used = sum(process.memory_bytes or 0 for process in device.jobs if process.pid in pids)
        if used > _OVER_BY * self._caps.memory_bytes:
            job.tell_once(
                "memory",
                f"warning: the job's {len(pids)} processes hold {format_size(used)}, over its cap "
                f"of {format_size(self._caps.memory_bytes)}: MPS caps each process, not the job.",
            )
        if self._caps.sms:
            job.tell_once(
                "sms",
                f"warning: each of the job's {len(pids)} processes can use {self._caps.sms} SMs, "
                "so together they can pass its cap.",
            )
