"""Finding out when a service is ready. It is never asked again, so no check wakes a parked one."""

import socket
import threading
import time
from collections.abc import Collection
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException
from ipaddress import ip_address

from gpuyard.host.ports import Listener, listeners
from gpuyard.model.service import LOOPBACK, Endpoint

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.05, 1.0
_ANSWER_S = 30.0
_PROXY_S = 0.2  # in which an engine's proxy hangs up if nothing listens behind it


class Probe:
    """For one start of a service. Its `socket` is readable once that is ready.

    It has a thread, since the answer may need the keeper to wake the job. The `strangers` were
    listening before that start.
    """

    def __init__(self, endpoint: Endpoint, strangers: Collection[Listener]) -> None:
        self.socket, self._done = socket.socketpair()
        self._endpoint, self._strangers = endpoint, strangers
        self._closed = threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()

    def close(self) -> None:
        """Ask no more."""
        self._closed.set()
        self.socket.close()

    def _watch(self) -> None:
        began, pause_s = time.monotonic(), _FIRST_PAUSE_S
        while not (self._closed.wait(pause_s) or self._is_ready()):
            pause_s = min(_LONGEST_PAUSE_S, _FIRST_PAUSE_S + (time.monotonic() - began) / 10)
        self._done.close()

    def _is_ready(self) -> bool:
        with suppress(OSError):
            return any(map(self._answers, self._addresses()))
        return False

    def _addresses(self) -> set[str]:
        port, _, address, published = self._endpoint
        there = [one for one in listeners() if one.port == port]
        own = {one.address for one in there if one not in self._strangers}
        if published and not there:  # an engine may forward the port with no socket of its own
            own.add(ip_address(address))
        loopback = {4: LOOPBACK, 6: "::1"}
        return {loopback[one.version] if one.is_unspecified else str(one) for one in own}

    def _answers(self, address: str) -> bool:
        port, path, _, published = self._endpoint
        with suppress(OSError, HTTPException):
            if path:
                with closing(HTTPConnection(address, port, timeout=_ANSWER_S)) as http:
                    http.request("GET", path)
                    with http.getresponse() as response:
                        response.read(1 << 16)
                        return 200 <= response.status < 400
            with socket.create_connection((address, port), _ANSWER_S) as connection:
                connection.settimeout(_PROXY_S)
                with suppress(TimeoutError):
                    return not published or bool(connection.recv(1))
                return True
        return False
