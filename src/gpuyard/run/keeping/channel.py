"""Speaking with a keeper: its starter hears events, and the job's user or root may cancel.

They may also ask what a service was started from, which its lease would show to all.
"""

import os
import select
import socket
from collections.abc import Sequence
from contextlib import suppress

import msgspec
from msgspec import Struct

from gpuyard.host.processes import user_name
from gpuyard.host.socket_names import peer_uid
from gpuyard.run.keeping.rules import Observation, Reason

START, STOP, CANCEL, DESCRIBE = b"start", b"stop", b"cancel", b"describe"
_MOST_VISITORS = 256


class Started(Struct, tag=True):
    """The job's first process runs; or it could not be started, for `errno`."""

    pid: int = 0
    errno: int = 0


class Exited(Struct, tag=True):
    """The first process has ended. If `outlived`, some of the job goes on."""

    code: int
    reason: Reason | None = None
    outlived: bool = False


class Ending(Struct, tag=True):
    """For the deputy: the job has had its SIGTERM."""

    reason: Reason


Event = Started | Ending | Exited | str  # or a line to tell the user


def send(channel: socket.socket, event: Event) -> None:
    """Whether the other end is still there or not."""
    with suppress(OSError):
        channel.send(msgspec.msgpack.encode(event), socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT)


def receive(channel: socket.socket) -> Event | None:
    """None once the other end has closed."""
    data = read(channel)
    return msgspec.msgpack.decode(data, type=Event) if data else None


def read(connection: socket.socket) -> bytes:
    """A message, or nothing once the other end has closed."""
    try:
        return connection.recv(1 << 16)
    except ConnectionResetError:  # it has left a message unread; its own come after this
        return read(connection)


class Inbox:
    """All that wakes a keeper. Most visitors to its lease say nothing: they wait for its end."""

    def __init__(
        self,
        listeners: Sequence[socket.socket],
        starter: socket.socket,
        uid: int,
        tied: bool,
        definition: str,
    ) -> None:
        self._definition = definition
        self._listeners, self._starter, self._uid, self._tied = listeners, starter, uid, tied
        self._hears_starter = True
        self._visitors: list[socket.socket] = []

    def wait(
        self, child_endings: int, others: Sequence[socket.socket], limit_s: float
    ) -> tuple[Observation, list[int]]:
        """Until a child ends, someone speaks or `limit_s` is over; and which others have news."""
        poll, seen = select.poll(), Observation()
        speakers = [*self._visitors, *[self._starter] * self._hears_starter]
        sockets = (*self._listeners, *speakers, *others)
        for descriptor in (child_endings, *(one.fileno() for one in sockets)):
            poll.register(descriptor, select.POLLIN)
        ready = dict(poll.poll(1000 * max(0, limit_s)))
        if child_endings in ready:
            os.read(child_endings, 1 << 16)
        for connection in [one for one in speakers if one.fileno() in ready]:
            words = read(connection)
            if connection is self._starter:
                seen = seen._replace(stop=words == STOP or self._tied)
            elif words == CANCEL and (uid := peer_uid(connection)) in (0, self._uid):
                seen = seen._replace(cancelled_by=user_name(uid))
                send(connection, "ending")
            elif words == DESCRIBE and peer_uid(connection) in (0, self._uid):
                send(connection, self._definition)
            if connection is not self._starter:
                self._visitors.remove(connection)
                connection.close()
            elif not words:
                self._hears_starter = False
        for listener in (one for one in self._listeners if one.fileno() in ready):
            with suppress(OSError):
                self._visitors.append(listener.accept()[0])
            if len(self._visitors) > _MOST_VISITORS:
                self._visitors.pop(0).close()
        return seen, [one.fileno() for one in others if one.fileno() in ready]
