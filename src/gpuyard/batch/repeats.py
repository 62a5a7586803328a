"""Which failures were for lack of room or by a neighbour, and how those runs start again. Pure."""

import re
from typing import Literal, NamedTuple

from gpuyard.batch.count import HEADROOM
from gpuyard.batch.lines import Line

MOST_STARTS = 3
_MORE_ROOM = 4
Cause = Literal["memory", "host memory", "fault"]

# For the pools of JAX, TensorFlow and vLLM, which run out with no word to the driver, and for runs
# without the library.
_OUT_OF_MEMORY = re.compile(
    r"CUDA(?: error:)? out of memory|CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation"
    r"|(?:CUBLAS|CUDNN|CUSOLVER|CUSPARSE)_STATUS_\w*ALLOC\w*_FAILED|CUFFT_ALLOC_FAILED"
    r"|RESOURCE_EXHAUSTED: (?:Out of memory|Failed to alloc)|OOM when allocating tensor"
    r"|cupy\.cuda\.memory\.OutOfMemoryError|No available memory for the cache blocks"
    r"|larger than the available KV cache memory"
)
# MPS gives all of its clients the error of the one that made it. A failed assert is the run's own.
_FAULT = re.compile(
    r"an illegal (?:memory access|instruction) was|misaligned address|unspecified launch failure"
    r"|CUDA_ERROR_(?:ILLEGAL_|MISALIGNED_|LAUNCH_FAILED|MPS_)|cudaError(?:Illegal|Misaligned|Mps)"
    r"|cudaErrorLaunchFailure|MPS (?:server|client)|did not reach the MPS daemon"
)


class Attempt(NamedTuple):
    """A run that is yet to start, after so many `starts`. A repeat has its `least_bytes`."""

    line: Line
    starts: int = 0
    least_bytes: int = 0


class Failure(NamedTuple):
    """What is known of one. It had `cap_bytes`, and asked in vain for `refused_bytes`.

    It `shared` its device, perhaps `under_mps`. `near_fault` says that a neighbour has just failed
    by a GPU fault, and `killed_for_memory` that the kernel has killed it, most likely.
    """

    output: str
    cap_bytes: int
    refused_bytes: int = 0
    shared: bool = False
    under_mps: bool = False
    near_fault: bool = False
    killed_for_memory: bool = False


def cause_of(failure: Failure) -> Cause | None:
    """None for a failure that is the run's own."""
    if failure.refused_bytes or _OUT_OF_MEMORY.search(failure.output):
        return "memory"
    if failure.shared and failure.killed_for_memory:
        return "host memory"
    is_fault = failure.near_fault or _FAULT.search(failure.output)
    return "fault" if failure.shared and failure.under_mps and is_fault else None


def repeat_of(
    attempt: Attempt, cause: Cause, failure: Failure, device_bytes: int, largest_bytes: int
) -> Attempt | None:
    """None if no start could have more. The last one has the largest device to itself."""
    starts = attempt.starts + 1
    if starts >= MOST_STARTS or (cause == "memory" and failure.cap_bytes >= largest_bytes):
        return None
    least = max(_MORE_ROOM * failure.cap_bytes, round(HEADROOM * failure.refused_bytes))
    if cause != "memory":
        least = device_bytes
    elif starts + 1 == MOST_STARTS or 2 * least > largest_bytes:
        least = largest_bytes
    return Attempt(attempt.line, starts, least)


def need_after(failure: Failure) -> int:
    """What a run that ran out of memory needs, as a guess for those that follow."""
    return max(failure.refused_bytes, int(2 * failure.cap_bytes / HEADROOM) - 1)
