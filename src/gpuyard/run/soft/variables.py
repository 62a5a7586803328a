"""The variables that put a process under its caps."""

from pathlib import Path

from gpuyard.host import mps
from gpuyard.model.caps import Caps, thread_percentage
from gpuyard.model.gpu import Device
from gpuyard.model.units import MIB

CAP, CAP_WITHOUT_MPS = "GPUYARD_MEMORY_BYTES", "GPUYARD_CAP_WITHOUT_MPS"
MEMORY_LIMIT, SM_PERCENT = "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT", "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"
_JAX_SHARE = 0.75  # of the total, by default


def soft_env(device: Device, caps: Caps, pipes: Path, has_library: bool) -> dict[str, str]:
    """What to add to a job's variables."""
    env = {mps.PIPES: str(pipes), **memory_env(device, caps.memory_bytes, has_library)}
    if caps.sms and device.sm_count:
        env[SM_PERCENT] = str(thread_percentage(caps.sms, device.sm_count))
    return env


def memory_env(device: Device, memory_bytes: int, has_library: bool) -> dict[str, str]:
    """Under its daemon, the device is always number 0."""
    env = {MEMORY_LIMIT: f"0={max(1, memory_bytes // MIB)}M", CAP: str(memory_bytes // MIB * MIB)}
    if not has_library and device.memory_bytes:
        share = _JAX_SHARE * memory_bytes / device.memory_bytes
        env["XLA_PYTHON_CLIENT_MEM_FRACTION"] = f"{share:.4f}"
    return env


def background_env(caps: Caps, soft: bool) -> dict[str, str]:
    """Under MPS, a lender's kernels go first. Without it, the library alone holds the cap."""
    if soft:
        return {"CUDA_MPS_CLIENT_PRIORITY": "1"}
    return {CAP: str(caps.memory_bytes), CAP_WITHOUT_MPS: "1"}
