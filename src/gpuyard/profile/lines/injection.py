"""Getting the tracer into a process, and finding the libcupti that suits that process."""

import ctypes
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from gpuyard.host.cupti_library import VARIABLE, find_cupti
from gpuyard.model.errors import BadInput, GpuyardError
from gpuyard.profile.lines.profilers import running_profiler
from gpuyard.profile.lines.protocol import ADDRESS
from gpuyard.run.preload import built_library

INJECTION = "CUDA_INJECTION64_PATH"
_IN_PACKAGES = "nvidia/cu*/lib/libcupti.so.[0-9]*"


def tracer() -> Path:
    """Built at first use."""
    return built_library(Path(__file__).with_name("tracer"), "libgpuyard-tracer.so")


def tracing_env(env: Mapping[str, str], address: str) -> dict[str, str]:
    """The driver starts the tracer. It is preloaded only to see the job's own use of CUPTI."""
    if env.get(INJECTION):
        raise BadInput(
            f"{INJECTION} is set, so another tool traces the job. Drop that, or --lines."
        )
    preloaded = f"{tracer()} {env.get('LD_PRELOAD', '')}".strip()
    return {**env, INJECTION: str(tracer()), "LD_PRELOAD": preloaded, ADDRESS: address}


def uses_cuda() -> bool:
    """Whether this process has loaded the driver."""
    with suppress(OSError):
        return bool(ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD))
    return False


def trace_this_process(address: str) -> None:
    """It returns once CUPTI is loaded."""
    if whose := running_profiler():
        raise GpuyardError(f"{whose}'s profiler is using CUPTI.")
    ctypes.CDLL(str(tracer())).gpuyard_trace(address.encode())


def cupti_for(pid: int, cuda_major: int | None) -> tuple[str, str | None]:
    """The process's own, which it has loaded or may yet load; else gpuyard's.

    Failing both, a name for its loader to try, and what to do if that fails too.
    """
    mapped = _mapped(pid)
    if loaded := [path for path in mapped if re.search(r"/libcupti[^/]*\.so", path)]:
        return loaded[0], None
    packages = (re.match(r".*/(?:site|dist)-packages", path) for path in mapped)
    for folder in dict.fromkeys(found[0] for found in packages if found):
        for path in sorted(Path(folder).glob(_IN_PACKAGES), reverse=True):
            if VARIABLE not in os.environ and int(path.name.split(".")[2]) <= (cuda_major or 99):
                return str(path), None
    try:
        return str(find_cupti(cuda_major)), None
    except GpuyardError as error:
        return f"libcupti.so.{cuda_major or 13}", str(error)


def _mapped(pid: int) -> list[str]:
    with suppress(OSError):
        return re.findall(r"(?m) (/.*)$", Path(f"/proc/{pid}/maps").read_text(errors="replace"))
    return []
