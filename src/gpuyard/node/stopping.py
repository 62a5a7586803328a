"""Ending a long-running command in good order."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def stop_on_signal() -> Iterator[threading.Event]:
    """An event that Ctrl-C or SIGTERM sets, in place of ending the process."""
    stop = threading.Event()

    def request_stop(*_: object) -> None:
        # From a thread: the interrupted code may hold the event's lock.
        threading.Thread(target=stop.set).start()

    before = {
        number: signal.signal(number, request_stop) for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
