"""A process that has the tracer, as gpuyard hears from it."""

import os
import socket
import threading
import uuid
from contextlib import suppress

import numpy as np

from gpuyard.host.cupti_library import VARIABLE
from gpuyard.profile.lines import protocol
from gpuyard.profile.lines.protocol import Kind
from gpuyard.profile.lines.windows import Times, Window, Work

TAKEN = (
    "The job uses CUPTI itself, as a profiler does. From then on it was not traced, so that both "
    "could work."
)
_HELD = (
    "The job could not be traced: another profiler holds CUPTI in its process, as PyTorch's does "
    "once it has run. Record before that, or in a new process."
)
_TRY_ANOTHER = f"Give the job a libcupti that suits the driver: its own, or else by {VARIABLE}"


class Tracee:
    """`has_news` is set at the end of each window, and of its tracing, for which it has a `why`."""

    def __init__(
        self, connection: socket.socket, pid: int, no_cupti: str | None, has_news: threading.Event
    ) -> None:
        self.pid, self.folder, self._no_cupti = pid, "/", no_cupti
        with suppress(OSError):
            self.folder = os.readlink(f"/proc/{pid}/cwd")
        self.is_traced, self.is_in_window = True, False
        self.has_gone = self.has_enough = False
        self.why: str | None = None
        self.used: set[str] = set()
        self.window: Window | None = None
        self.windows_told = 0
        self._connection, self._has_news = connection, has_news
        self._operations: list[bytes] = []
        self._names: dict[int, str] = {}
        self._devices: dict[int, str] = {}

    @property
    def has_worked(self) -> bool:
        """Whether it has `used` any device."""
        return bool(self.used)

    def may_hide_work_on(self, device: str) -> bool:
        """Whether, if it goes on untraced, the others would take its work there for idleness."""
        return device in self.used or not self.used

    def trace(self, seconds: float) -> None:
        """Open a window, unless the last is still to end; or with 0, end one early."""
        if seconds and self.is_in_window:
            return
        if seconds:
            self.window, self.is_in_window, self.has_enough = None, True, False
        with suppress(OSError):
            self._connection.send(protocol.ORDER.pack(round(1000 * seconds)), socket.MSG_NOSIGNAL)

    def dismiss(self) -> None:
        """It `has_gone` once it has let go of CUPTI."""
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_WR)

    def hang_up(self) -> None:
        """The process goes on untraced."""
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def listen(self) -> None:
        """Until it has gone."""
        with suppress(OSError), self._connection:
            while message := self._receive():
                (kind,) = protocol.KIND.unpack_from(message)
                self._hear(Kind(kind), message[protocol.KIND.size :])
        self.has_gone = True
        self._stop(self.why)

    def _receive(self) -> bytes:
        try:
            return self._connection.recv(protocol.MOST_MESSAGE_BYTES)
        except ConnectionResetError:  # it has left an order unread; its own words come after this
            return self._receive()

    def _hear(self, kind: Kind, body: bytes) -> None:
        if kind == Kind.OPERATIONS:
            self._operations.append(body)
        elif kind == Kind.NAME:
            (address,) = protocol.NAME.unpack_from(body)
            self._names[address] = body[protocol.NAME.size :].decode(errors="replace")
        elif kind == Kind.DEVICE:
            number, identity = protocol.DEVICE.unpack(body)
            self._devices[number] = str(uuid.UUID(bytes=identity))
        elif kind == Kind.WINDOW:
            self.window = self._closed(*protocol.WINDOW.unpack(body))
            self.used.update(self.window.work if self.window else ())
            self._operations, self.is_in_window = [], False
            self.windows_told += 1
            self._has_news.set()
        elif kind == Kind.ENOUGH:
            self.has_enough = True
            self._has_news.set()
        elif kind == Kind.TAKEN:
            self._stop(TAKEN)
        elif b"MULTIPLE_SUBSCRIBERS" in body:
            self._stop(_HELD)
        else:
            cause = self._no_cupti or f"CUPTI said: {body.decode(errors='replace')}. {_TRY_ANOTHER}"
            self._stop(f"The job could not be traced. {cause}.")

    def _stop(self, why: str | None) -> None:
        self.why, self.is_traced, self.is_in_window = why, False, False
        self._has_news.set()

    def _closed(
        self, opened: int, opened_ns: int, closed: int, closed_ns: int, dropped: int
    ) -> Window | None:
        """CUPTI's clock is the wall's, unless an earlier profiler has given it another."""
        if dropped or closed <= opened:
            return None
        every = np.frombuffer(b"".join(self._operations), protocol.OPERATION)
        seconds_a_tick = (closed_ns - opened_ns) / (closed - opened) / 1e9

        def on_the_wall(ticks: np.ndarray) -> Times:
            since = (ticks - np.uint64(opened)).view(np.int64).astype(np.float64)
            times: Times = opened_ns / 1e9 + since * seconds_a_tick
            return times

        work = {}
        for number, device in self._devices.items():
            if len(there := every[every["device"] == number]):
                has_ended = (there["start"] > 0) & (there["end"] >= there["start"])
                done = there[has_ended]
                times = on_the_wall(done["start"]), on_the_wall(done["end"])
                work[device] = Work(*times, done["name"], done["blocks"], not has_ended.all())
        return Window(opened_ns / 1e9, closed_ns / 1e9, work, dict(self._names), len(every))
