"""Which failures were for lack of room or by a neighbour, and how those runs start again. Pure."""

import re
from typing import Literal, NamedTuple

from gpuyard.batch.count import HEADROOM
from gpuyard.batch.lines import Line

MOST_STARTS = 3
_MORE_ROOM = 4
Cause = Literal["memory", "host memory", "fault", "device", "limit"]

# The pools of JAX, TensorFlow and vLLM run out with no word to the driver.
_POOL_IS_FULL = re.compile(
    r"RESOURCE_EXHAUSTED: (?:Out of memory|Failed to alloc)|OOM when allocating tensor"
    r"|No available memory for the cache blocks|larger than the available KV cache memory"
)
# For runs without the library.
_OUT_OF_MEMORY = re.compile(
    r"CUDA(?: error:)? out of memory|CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation"
    r"|(?:CUBLAS|CUDNN|CUSOLVER|CUSPARSE)_STATUS_\w*ALLOC\w*_FAILED|CUFFT_ALLOC_FAILED"
    r"|cupy\.cuda\.memory\.OutOfMemoryError"
)
# MPS gives all of its clients the error of the one that made it. A failed assert is the run's own.
_FAULT = re.compile(
    r"an illegal (?:memory access|instruction) was|misaligned address|unspecified launch failure"
    r"|CUDA_ERROR_(?:ILLEGAL_|MISALIGNED_|LAUNCH_FAILED)|cudaError(?:Illegal|Misaligned)"
    r"|cudaErrorLaunchFailure"
)
_MPS_IS_GONE = re.compile(r"CUDA_ERROR_MPS_|cudaErrorMps|MPS (?:server|client|daemon)")
_EXCEPTION = re.compile(r"(?m)^(?!\S*ChildFailedError)[\w.]*(?:Error|Exception)\b")
_LAST_LINES = 10


class Attempt(NamedTuple):
    """A run that is yet to start, after so many `starts`.

    A repeat is to have `room_bytes`, and where less is spare to borrow, at least `least_bytes`.
    It may need a `new_lease`, whose limits count from its start.
    """

    line: Line
    starts: int = 0
    room_bytes: int = 0
    least_bytes: int = 0
    new_lease: bool = False


class Ending(NamedTuple):
    """What is known of a run's end. It had `cap_bytes`, and asked in vain for `refused_bytes`.

    It `shared` its device, perhaps `under_mps`. `near_fault` says that a neighbour has just failed
    by a GPU fault, and `killed_for_memory` that the kernel has killed it, most likely.
    """

    code: int
    output: str
    cap_bytes: int
    refused_bytes: int = 0
    shared: bool = False
    under_mps: bool = False
    near_fault: bool = False
    killed_for_memory: bool = False
    device_is_sick: bool = False


def cause_of(ending: Ending) -> Cause | None:
    """None for a failure that is the run's own, and for a success.

    An exit code of 0 may be that of a later command on the line, such as an echo.
    """
    said = _last_words(ending)
    if ending.code and ending.device_is_sick:
        return "device"
    has_failed = ending.code or _EXCEPTION.match(said)  # or it has coped, and only says so
    is_reported = _POOL_IS_FULL.search(said) or (has_failed and _OUT_OF_MEMORY.search(said))
    if ending.refused_bytes or is_reported:
        return "memory"
    if ending.shared and ending.killed_for_memory:
        return "host memory"
    is_fault = (ending.code and ending.near_fault) or _FAULT.search(said)
    is_lost = ending.code and _MPS_IS_GONE.search(said)
    return "fault" if ending.under_mps and ((ending.shared and is_fault) or is_lost) else None


def _last_words(ending: Ending) -> str:
    """An error that the run has caught is not what it ended of."""
    output = ending.output if ending.code else "\n".join(ending.output.split("\n")[-_LAST_LINES:])
    return output[max((found.start() for found in _EXCEPTION.finditer(output)), default=0) :]


def repeat_of(
    attempt: Attempt, cause: Cause, ending: Ending, device_bytes: int, largest_bytes: int
) -> Attempt | None:
    """None if no start could have more. The last one has a device to itself."""
    starts, cap = attempt.starts + 1, ending.cap_bytes
    if starts >= MOST_STARTS or (cause == "memory" and cap >= largest_bytes):
        return None
    if cause != "memory":
        return Attempt(attempt.line, starts, device_bytes, min(cap, device_bytes), cause == "limit")
    least = min(largest_bytes, round(HEADROOM * max(cap, ending.refused_bytes)))
    room = max(_MORE_ROOM * cap, least)
    if starts + 1 == MOST_STARTS or 2 * room > largest_bytes:
        room = largest_bytes
    return Attempt(attempt.line, starts, room, least)


def need_after(ending: Ending) -> int:
    """What a run that ran out of memory needs, as a guess for those that follow."""
    return max(ending.refused_bytes, int(2 * ending.cap_bytes / HEADROOM) - 1)
