"""Names in Linux's abstract socket space: node-wide, across users, and gone with their holders.

The kernel lets one process bind a name, frees it when the last holder ends, and lists all names
in /proc/net/unix. A name has room for about 100 characters, so more is said in a note:
`note/NONCE/N/TEXT`, the Nth piece of some JSON in base64.

A name that listens can be waited for. A connection to it, accepted or not, hangs up when the name
goes, however its holder ends.
"""

import errno
import re
import socket
import struct
import time
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from hashlib import blake2b
from pathlib import Path
from typing import TypeVar

import msgspec

from gpuyard.host.host import Host

T = TypeVar("T")

_NOTE = re.compile(r"note/(\w+)/([0-9]{1,3})/([\w=-]+)")
_PIECE = 48
_BACKLOG = 128
_CREDENTIALS = struct.Struct("iII")  # pid, uid and gid


def bind(host: Host, name: str) -> socket.socket | None:
    """The name, held until it is closed; None if it is someone else's."""
    bound = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
    try:
        bound.bind(f"\0{_prefix(host)}{name}")
    except OSError as error:
        bound.close()
        if error.errno == errno.EADDRINUSE:
            return None
        raise
    return bound


def listen(host: Host, name: str) -> list[socket.socket]:
    """The name, listening; nothing if it is someone else's."""
    if (bound := bind(host, name)) is None:
        return []
    bound.listen(_BACKLOG)
    bound.setblocking(False)
    return [bound]


def connect(host: Host, name: str) -> socket.socket | None:
    """A connection that never blocks; None if the name has gone, or takes none."""
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
    connection.setblocking(False)
    if connection.connect_ex(f"\0{_prefix(host)}{name}"):
        connection.close()
        return None
    return connection


def peer_uid(connection: socket.socket) -> int:
    """The user at its other end, by the kernel's word."""
    return _peer(connection)[1]


def peer_pid(connection: socket.socket) -> int:
    """The process at its other end, as it is numbered here, even from a container."""
    return _peer(connection)[0]


def bind_noted(
    host: Host, nonce: str, note: msgspec.Struct, names: Iterable[str] = ()
) -> list[socket.socket]:
    """A note, and then names of our own, so that whoever sees those can read the note."""
    text = urlsafe_b64encode(msgspec.json.encode(note)).decode()
    pieces = (text[start : start + _PIECE] for start in range(0, len(text), _PIECE))
    noted = (f"note/{nonce}/{number}/{piece}" for number, piece in enumerate(pieces))
    return [bound for name in (*noted, *names) if (bound := bind(host, name))]


def close(sockets: list[socket.socket]) -> None:
    """Let go of these, the last first."""
    while sockets:
        sockets.pop().close()


@contextmanager
def in_turn(host: Host, name: str, limit_s: float = 10) -> Iterator[None]:
    """Run the body while no other does under `name`. A holder that hangs is passed at `limit_s`."""
    deadline, pause_s = time.monotonic() + limit_s, 0.005
    while (bound := bind(host, f"turn/{name}")) is None and time.monotonic() < deadline:
        time.sleep(pause_s)
        # It grows, or dozens who wait would starve the one whose turn it is.
        pause_s = min(1.5 * pause_s, 0.1)
    try:
        yield
    finally:
        if bound:
            bound.close()


def bound_names(host: Host) -> frozenset[str]:
    """The node's names: a cheap value that changes whenever a lease or the queue does."""
    pattern = re.compile(rf" @{_prefix(host)}([\w./=-]+)$", re.MULTILINE | re.ASCII)
    # The table is read a page at a time and can skip a row when another goes, hence twice.
    tables = {Path("/proc/net/unix").read_bytes().decode(errors="replace") for _ in range(2)}
    return frozenset(name for table in tables for name in pattern.findall(table))


class Notes:
    """The notes among some names."""

    def __init__(self, names: Iterable[str]) -> None:
        self._pieces: dict[str, dict[int, str]] = defaultdict(dict)
        for match in filter(None, map(_NOTE.fullmatch, names)):
            self._pieces[match[1]][int(match[2])] = match[3]

    def read(self, nonce: str, kind: type[T]) -> T | None:
        """None where there is no whole note of this kind."""
        text = "".join(piece for _, piece in sorted(self._pieces.get(nonce, {}).items()))
        try:
            return msgspec.json.decode(urlsafe_b64decode(text), type=kind)
        except (ValueError, RecursionError):
            return None


def _peer(connection: socket.socket) -> tuple[int, ...]:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return _CREDENTIALS.unpack(credentials)


def _prefix(host: Host) -> str:
    return f"gpuyard/1/{blake2b(host.identity.encode(), digest_size=6).hexdigest()}/"
