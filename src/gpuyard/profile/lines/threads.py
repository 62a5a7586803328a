"""Which thread's lines count, at each time. It is pure."""

from collections.abc import Callable, Sequence
from heapq import nlargest
from typing import NamedTuple

from gpuyard.profile.lines.sites import is_own
from gpuyard.profile.lines.stacks import Change, Stack, Stacks
from gpuyard.profile.lines.windows import Times

_ENTRIES = ("<module>", "_run_module_as_main")
_ONLY_WAITS_FROM, _POLLS_SEEN = 0.9, 2  # of the time, in so many stays
_LONG_WAIT_S = 1.0
_WORKS_FROM = 0.02  # of the time, which a heartbeat does not reach

Waits = Callable[[Stack], bool]


class _Stay(NamedTuple):
    start: float
    end: float
    stack: Stack

    @property
    def seconds(self) -> float:
        return self.end - self.start


def driving_thread(
    stacks: Stacks, named: int | None, waits: Waits, starts: Times
) -> Sequence[Change]:
    """The main thread, but for the time in which it leaves the GPU to another.

    `starts` are those of the GPU's operations.
    """
    threads = stacks.threads
    if named is not None:
        return threads.get(named, ())
    mains = (one for one in threads.values() if one[0][1] and one[0][1][0].function in _ENTRIES)
    main = next(mains, max(threads.values(), key=len))
    stays = _stays(main, main[0][0], stacks.end)
    others = [one for one in threads.values() if one is not main]
    changes = dict(main)
    for wait in _left_to_others(stays, waits, starts):
        meanwhile = (_stays(one, wait.start, wait.end) for one in others)
        working = (one for one in meanwhile if _worked_s(one, waits) >= _WORKS_FROM * wait.seconds)
        changes |= {stay.start: stay.stack for stay in max(working, key=len, default=())}
    return sorted(changes.items())


def _left_to_others(stays: Sequence[_Stay], waits: Waits, starts: Times) -> list[_Stay]:
    """It does nothing but wait, or the GPU still gets work late in a long wait."""
    longest = nlargest(_POLLS_SEEN, stays, key=lambda stay: stay.seconds)
    longest = [stay for stay in longest if stay.stack and waits(stay.stack)]
    if sum(stay.seconds for stay in longest) >= _ONLY_WAITS_FROM * sum(s.seconds for s in stays):
        return longest
    long = (stay for stay in stays if stay.seconds >= _LONG_WAIT_S and waits(stay.stack))
    return [
        one for one in long if ((one.end - one.seconds / 2 < starts) & (starts < one.end)).any()
    ]


def _worked_s(stays: Sequence[_Stay], waits: Waits) -> float:
    own = (stay for stay in stays if any(map(is_own, stay.stack)))
    return sum(stay.seconds for stay in own if not waits(stay.stack))


def _stays(thread: Sequence[Change], start: float, end: float) -> list[_Stay]:
    """As far as they lie between those times."""
    ends = [*(at for at, _ in thread[1:]), end]
    stays = (
        _Stay(max(at, start), min(until, end), stack)
        for (at, stack), until in zip(thread, ends, strict=True)
    )
    return [stay for stay in stays if stay.seconds > 0]
