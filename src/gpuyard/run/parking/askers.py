"""Those who wait for a job's room, or ask for it. They are answered by hanging up."""

import socket
from collections.abc import Collection
from contextlib import suppress
from typing import get_args

from gpuyard.host.host import Host
from gpuyard.host.socket_names import close, listen
from gpuyard.run.parking.protocol import Ask

_MOST = 256


class Askers:
    """Any user may ask: the job has allowed it, and wakes again where there is room."""

    def __init__(self, host: Host, job: str) -> None:
        self._host, self._name = host, f"room/{job}"
        self._listeners: list[socket.socket] = []
        self._visitors: dict[socket.socket, Ask | None] = {}

    @property
    def sockets(self) -> list[socket.socket]:
        """Those that bring news."""
        return [*self._listeners, *self._visitors]

    @property
    def asks(self) -> set[Ask]:
        """What is asked now."""
        return {what for what in self._visitors.values() if what}

    def open(self) -> None:
        """While the job has its room."""
        self._listeners = self._listeners or listen(self._host, self._name)

    def close(self) -> None:
        """Once it has given that back."""
        close(self._listeners)
        self.hang_up(None, *get_args(Ask))

    def hang_up(self, *on: Ask | None) -> None:
        """None stands for those who only wait."""
        for visitor in [one for one, what in self._visitors.items() if what in on]:
            self._drop(visitor)

    def read(self, ready: Collection[int]) -> None:
        """Take in the news on these descriptors."""
        for visitor in [one for one in self._visitors if one.fileno() in ready]:
            words = b""
            with suppress(OSError):
                words = visitor.recv(64)
            self._visitors[visitor] = next((one for one in get_args(Ask) if one == words), None)
            if not self._visitors[visitor]:
                self._drop(visitor)
        for listener in (one for one in self._listeners if one.fileno() in ready):
            with suppress(OSError):
                self._visitors[listener.accept()[0]] = None
            if len(self._visitors) > _MOST:
                self._drop(next(iter(self._visitors)))

    def _drop(self, visitor: socket.socket) -> None:
        del self._visitors[visitor]
        visitor.close()
