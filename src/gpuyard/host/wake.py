"""Waking this process: when a child of it ends, and from a stop."""

import ctypes
import math
import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager


def child_endings() -> int:
    """A descriptor that is readable after each SIGCHLD. It is for the rest of this process."""
    reading, writing = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(writing, warn_on_full_buffer=False)
    return reading


class _SignalEvent(ctypes.Structure):
    """`struct sigevent`. Its zeros mean SIGEV_SIGNAL."""

    _fields_ = (("value", ctypes.c_void_p), ("number", ctypes.c_int), ("rest", ctypes.c_int * 13))


@contextmanager
def continued_at(deadline: float) -> Iterator[None]:
    """Have the kernel send us SIGCONT at this monotonic time. Nothing else reaches past a stop."""
    if deadline == math.inf:
        yield
        return
    librt, timer = ctypes.CDLL("librt.so.1"), ctypes.c_void_p()
    event = _SignalEvent(number=signal.SIGCONT)
    librt.timer_create(time.CLOCK_MONOTONIC, ctypes.byref(event), ctypes.byref(timer))
    once_after_s = (ctypes.c_long * 4)(0, 0, max(0, int(deadline - time.monotonic())) + 1, 0)
    librt.timer_settime(timer, 0, once_after_s, None)
    try:
        yield
    finally:
        librt.timer_delete(timer)
