"""The variables that put a process on a soft slice, and the library that is preloaded into it."""

import os
import re
import shutil
import subprocess
from hashlib import blake2b
from pathlib import Path

from platformdirs import user_cache_path

from gpuyard.host import mps
from gpuyard.host.built_library import build_once
from gpuyard.model.caps import Caps, thread_percentage
from gpuyard.model.errors import GpuyardError
from gpuyard.model.gpu import Device
from gpuyard.model.tell import Tell
from gpuyard.model.units import MIB

_SOURCES = Path(__file__).with_name("library")
# No libc at link time, so no symbol versions. -O2 makes the tail call that dlsym needs.
_FLAGS = (
    *("-O2", "-shared", "-fPIC", "-fvisibility=hidden", "-fno-stack-protector"),
    *("-U_FORTIFY_SOURCE", "-nostdlib", "-Wl,-Bsymbolic,--no-as-needed", "-l:libdl.so.2"),
    "-lgcc",  # which has the atomics on Arm
)
_JAX_SHARE = 0.75  # of the total, by default


def soft_env(
    device: Device, caps: Caps, pipes: Path, library: Path | None, inherit: bool = True
) -> dict[str, str]:
    """What to add to a job's variables. Under its daemon, the device is always number 0."""
    env = {
        mps.PIPES: str(pipes),
        "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT": f"0={max(1, caps.memory_bytes // MIB)}M",
        "GPUYARD_MEMORY_BYTES": str(caps.memory_bytes // MIB * MIB),
    }
    if caps.sms and device.sm_count:
        env["CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"] = str(thread_percentage(caps.sms, device.sm_count))
    if library:
        env |= preload_env(library, inherit)
    elif device.memory_bytes:
        share = _JAX_SHARE * caps.memory_bytes / device.memory_bytes
        env["XLA_PYTHON_CLIENT_MEM_FRACTION"] = f"{share:.4f}"
    return env


def preload_env(library: Path | None, inherit: bool = True) -> dict[str, str]:
    """What loads the library into a job, before any that the user preloads."""
    others = os.environ.get("LD_PRELOAD", "") if inherit else ""
    return {"LD_PRELOAD": f"{library} {others}".strip()} if library else {}


def cap_library(tell: Tell) -> Path | None:
    """The library, built at first use. Without it the caps still hold, so that is a warning."""
    try:
        return _built()
    except (GpuyardError, OSError) as error:
        tell(
            f"warning: the job will see the whole device's total memory, since {error}\n"
            "The caps hold, and JAX is told its share. Give vLLM its own with "
            "--gpu-memory-utilization."
        )
        return None


def _built() -> Path:
    sources = [file.read_text() for file in sorted(_SOURCES.glob("*.[ch]"))]
    recipe = repr((sources, _FLAGS, os.uname().machine)).encode()
    folder = user_cache_path("gpuyard") / "soft" / blake2b(recipe, digest_size=8).hexdigest()
    if re.search(r"[\s:,]", str(folder)):
        raise GpuyardError(f"LD_PRELOAD cannot name {folder}. Set XDG_CACHE_HOME to another.")
    folder.mkdir(0o755, parents=True, exist_ok=True)
    return build_once(folder / "libgpuyard-cap.so", _compile)


def _compile(draft: Path) -> None:
    compiler = shutil.which("cc")
    if compiler is None:
        raise GpuyardError("there is no C compiler (cc) to build the library that shows the cap.")
    argv = [compiler, *map(str, sorted(_SOURCES.glob("*.c"))), "-o", str(draft), *_FLAGS]
    done = subprocess.run(argv, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise GpuyardError(f"cc cannot build {_SOURCES}: {done.stderr.strip()[-300:]}")
