"""The processes that NVML lists on a device."""

from typing import Any

import pynvml
from msgspec.structs import replace

from gpuyard.host.host import Host
from gpuyard.host.processes import read_process
from gpuyard.model.display import displays_among
from gpuyard.model.gpu import Process


def processes_on(host: Host, handle: Any) -> tuple[Process, ...]:
    """The compute and graphics processes on a GPU or MIG device. Raises NVMLError."""
    computing, drawing = _listed("Compute", handle), {}
    try:
        drawing = _listed("Graphics", handle)
    except pynvml.NVMLError as error:
        if error.value != pynvml.NVML_ERROR_NOT_SUPPORTED:
            raise
    found = [read_process(host, pid, used) for pid, used in sorted((computing | drawing).items())]
    displays = displays_among(found, drawing, computing)
    return tuple(replace(one, display=True) if one.pid in displays else one for one in found)


def _listed(kind: str, handle: Any) -> dict[int, int | None]:
    """Memory by pid, from the newest call that the driver has. Those before 510 have no `_v3`."""
    try:
        listed = getattr(pynvml, f"nvmlDeviceGet{kind}RunningProcesses_v3")(handle)
    except pynvml.NVMLError as error:
        if error.value != pynvml.NVML_ERROR_FUNCTION_NOT_FOUND:
            raise
        listed = getattr(pynvml, f"nvmlDeviceGet{kind}RunningProcesses_v2")(handle)
    return {process.pid: process.usedGpuMemory for process in listed}
