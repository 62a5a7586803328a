"""Signals to gpuyard: passing them on to a job, or keeping them from cutting work short."""

import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
PASSED_ON = {*STOPS, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}
_FROM_KEYBOARD = {signal.SIGINT, signal.SIGQUIT}
_SI_KERNEL = 0x80


class SignalRelay:
    """In a `with` block of the main thread, signals are held back, and `wait` gives them to `send`.

    The terminal sends Ctrl-C to the job itself, and a second one would cut its clean-up short. So
    that only sets `ctrl_c`. `first` is called for each, before anything else.
    """

    def __init__(
        self,
        send: Callable[[int], None],
        ctrl_c: threading.Event | None = None,
        first: Callable[[], None] = lambda: None,
    ) -> None:
        self.ctrl_c, self._send, self._first = ctrl_c or threading.Event(), send, first

    def __enter__(self) -> "SignalRelay":
        self._handlers = {
            number: signal.signal(number, lambda number, _: self._send(number))
            for number in PASSED_ON
            if signal.getsignal(number) is not signal.SIG_IGN  # as under nohup
        }
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*self._handlers, signal.SIGURG})
        return self

    def __exit__(self, *_: object) -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def wait(self, block: Callable[[], object]) -> None:
        """Until `block` returns. It gets a thread: only sigwaitinfo tells who sent a signal."""
        done, main = threading.Event(), threading.get_ident()

        def block_and_wake() -> None:
            try:
                block()
            finally:
                done.set()
                signal.pthread_kill(main, signal.SIGURG)  # which is harmless if it comes late

        threading.Thread(target=block_and_wake, daemon=True).start()
        while not done.is_set() or self._handlers.keys() & signal.sigpending():
            got = signal.sigwaitinfo({*self._handlers, signal.SIGURG})
            if got.si_signo == signal.SIGURG:
                continue
            self._first()
            if got.si_code != _SI_KERNEL or got.si_signo not in _FROM_KEYBOARD:
                self._send(got.si_signo)
            elif got.si_signo == signal.SIGINT:
                self.ctrl_c.set()


def outlast_signals() -> None:
    """Let none of those for a job end this process. What it starts still gets them as it should."""
    for number in PASSED_ON:  # a handler, since a job would inherit SIG_IGN
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # while it is ignored, exit codes are dropped
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {*PASSED_ON, signal.SIGCHLD})


@contextmanager
def dying_of_ctrl_c() -> Iterator[None]:
    """End by SIGINT itself: a shell goes on with its loop or script after a mere exit code."""
    try:
        yield
    except KeyboardInterrupt:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
        raise  # process 1 of a container is deaf to it


@contextmanager
def noting_continues() -> Iterator[list[int]]:
    """A list that grows when this process is continued, as by `fg` after Ctrl-Z."""
    received: list[int] = []
    before = signal.signal(signal.SIGCONT, lambda number, _: received.append(number))
    try:
        yield received
    finally:
        signal.signal(signal.SIGCONT, before)


@contextmanager
def held_signals() -> Iterator[list[int]]:
    """Only note signals, in the list given. If the body ends well, the first then takes effect."""
    received: list[int] = []
    with _handled_by(lambda number, _: received.append(number)):
        yield received
    if received:
        signal.raise_signal(received[0])


@contextmanager
def noting_stops() -> Iterator[list[int]]:
    """Note SIGINT and SIGTERM in the list given. SIGHUP ends the process as ever."""
    received: list[int] = []
    with _handled_by(lambda number, _: received.append(number), STOPS[:2]):
        yield received


def signals_as_interrupts() -> AbstractContextManager[None]:
    """Raise KeyboardInterrupt for each, with its number, so that clean-up code runs."""

    def interrupt(number: int, _: object) -> None:
        raise KeyboardInterrupt(number)

    return _handled_by(interrupt)


@contextmanager
def stop_on_signal() -> Iterator[threading.Event]:
    """An event that each sets, for a long-running command to end in good order."""
    stop = threading.Event()
    # From a thread: the interrupted code may hold the event's lock.
    with _handled_by(lambda *_: threading.Thread(target=stop.set).start()):
        yield stop


@contextmanager
def _handled_by(
    handler: Callable[[int, Any], object], numbers: Sequence[int] = STOPS
) -> Iterator[None]:
    in_main = threading.current_thread() is threading.main_thread()
    # One that is ignored, as by nohup, stays so.
    heeded = [n for n in numbers if in_main and signal.getsignal(n) != signal.SIG_IGN]
    before = {number: signal.signal(number, handler) for number in heeded}
    try:
        yield
    finally:
        for number, old in before.items():
            signal.signal(number, old)


@contextmanager
def stops_to_poll() -> Iterator[tuple[int, list[int]]]:
    """A descriptor that each makes readable, for a loop to wake by; and a list of them."""
    received: list[int] = []
    wake = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)

    def note(number: int, _: object) -> None:
        received.append(number)
        os.eventfd_write(wake, 1)

    try:
        with _handled_by(note):
            yield wake, received
    finally:
        os.close(wake)
