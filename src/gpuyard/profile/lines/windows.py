"""A window of tracing: the time that it vouches for, and when the next one is. It is pure."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Times = NDArray[np.float64]

# This bounds the records to be sent and joined. CUPTI slows launches between the windows too.
_OPERATIONS_A_SECOND = 2500
_LONGEST_PAUSE_S = 2.0
_QUEUE_LENGTH = 1024  # launches, after which the driver makes the caller wait
_JOINS_WITHIN_S, _AT_REST_S = 0.02, 0.05


class Work(NamedTuple):
    """A process's operations on one device that have ended. Times are the wall clock's.

    A copy or a memset has the name 0, and 0 blocks if it goes to or from the host.
    """

    start: Times
    end: Times
    name: NDArray[np.uint64]
    blocks: NDArray[np.uint32]
    has_more: bool = False  # which were launched, and had not ended


class Window(NamedTuple):
    """Of one process, by the UUIDs of its devices."""

    opened: float
    closed: float
    work: Mapping[str, Work]
    names: Mapping[int, str]
    operations: int


class Span(NamedTuple):
    """A time in which all that a device did is known. It may end `at_rest`.

    A full queue of such operations as it had would take `queue_s`, if it had enough to tell.
    """

    start: float
    end: float
    at_rest: bool
    queue_s: float = math.inf
    has_more: bool = False  # launched in it, and never to be traced


def span_of(
    windows: Sequence[Window], device: str, before: Span | None, guesses: bool = False
) -> Span | None:
    """For the same window of all processes, after the span `before`.

    What was launched before a window is not traced, and may run well into it. So it vouches only
    from its first operation, unless the device was known to be at rest, or the tracing ran on.
    Where no counter would show a long pause, it `guesses` that the earlier work is done within a
    full queue's time.
    """
    there = [one.work[device] for one in windows if device in one.work]
    opened, closed = max(one.opened for one in windows), min(one.closed for one in windows)
    queue_s, start = before.queue_s if before else math.inf, math.inf
    if there and all(len(work.start) for work in there):
        start = max(opened, *(float(work.start.min()) for work in there))
    was_at_rest = before and before.at_rest and opened - before.end < _JOINS_WITHIN_S
    if was_at_rest or (before and opened == before.end and not before.has_more):
        start = opened
    elif guesses:
        start = min(start, opened + queue_s)
    end = min([closed, *(float(one.end.max(initial=0)) for one in there if one.has_more)])
    if end <= start:
        return None
    last = max((float(work.end.max(initial=0)) for work in there), default=start - _AT_REST_S)
    seconds = np.concatenate([np.empty(0), *(work.end - work.start for work in there)])
    if len(seconds) >= _QUEUE_LENGTH:
        queue_s = float(_QUEUE_LENGTH * seconds.mean() + seconds.max())
    at_rest = end == closed and closed - last >= _AT_REST_S
    return Span(start, end, at_rest, queue_s, any(work.has_more for work in there))


def pause_after(last: Sequence[Window]) -> float:
    """Only a job that launches often is not always traced."""
    pauses = (one.operations / _OPERATIONS_A_SECOND - (one.closed - one.opened) for one in last)
    return min(_LONGEST_PAUSE_S, max([0, *pauses]))
