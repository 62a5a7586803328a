"""A fork's open files: it must keep open nothing whose closing someone waits for."""

import os
import select
import stat
from collections.abc import Callable, Collection
from contextlib import suppress


def is_pipe(descriptor: int) -> bool:
    """Or a socket. Its reader sees the end only once every copy is closed."""
    kind = os.fstat(descriptor).st_mode
    return stat.S_ISFIFO(kind) or stat.S_ISSOCK(kind)


def is_writable(descriptor: int) -> bool:
    """Whether a short write would return at once."""
    poll = select.poll()
    poll.register(descriptor, select.POLLOUT)
    return bool(poll.poll(0))


def drop_private(kept: Collection[int]) -> None:
    """Let go of the sockets, pipes and locks that this program has opened, all but `kept`."""

    def is_private(descriptor: int) -> bool:
        kind = os.fstat(descriptor).st_mode
        may_be_awaited = is_pipe(descriptor) or stat.S_ISREG(kind) or stat.S_ISDIR(kind)
        return may_be_awaited and descriptor not in kept and not os.get_inheritable(descriptor)

    _drop(is_private)


def drop_inherited() -> None:
    """Let go of the standard streams, and of all else that was open for a job to inherit."""
    _drop(os.get_inheritable)


def _drop(chosen: Callable[[int], bool]) -> None:
    """The numbers stay taken, since objects of the parent's still have them."""
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):
            if chosen(descriptor):
                os.dup2(nothing, descriptor, inheritable=os.get_inheritable(descriptor))
    os.close(nothing)
