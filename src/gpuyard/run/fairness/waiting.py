"""Waiting in the queue: asleep, until one of those in the way has gone."""

import select
import socket
import time
from collections.abc import Sequence

from gpuyard.host.host import Host
from gpuyard.host.leases import address_of, is_stopped
from gpuyard.host.marker import last_change
from gpuyard.host.socket_names import connect
from gpuyard.model.lease import Waiter
from gpuyard.run.fairness.busy import Blocker

_FIRST_PAUSE_S = 0.05
_LONGEST_PAUSE_S = 2.0


class Sleeper:
    """One waiter's connections to its blockers."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._open: dict[str, socket.socket] = {}
        self._pause_s = _FIRST_PAUSE_S
        self._layout = last_change(host)

    def sleep(self, blockers: Sequence[Blocker], limit_s: float, heeds_layout: bool) -> None:
        """For at most `limit_s`. If some blocker will give no sign, only for a growing pause."""
        addresses = {address_of(one) for one in blockers if one}
        for address in self._open.keys() - addresses:
            self._open.pop(address).close()
        for address in addresses - self._open.keys():
            if connection := connect(self._host, address):
                self._open[address] = connection
        if None in blockers or not addresses or addresses - self._open.keys():
            limit_s = min(limit_s, self._pause_s)
            self._pause_s = min(2 * self._pause_s, _LONGEST_PAUSE_S)
        hangups = select.poll()
        for connection in self._open.values():
            hangups.register(connection, select.POLLHUP)
        deadline = time.monotonic() + limit_s
        while (left_s := deadline - time.monotonic()) > 0:
            hung_up = hangups.poll(1000 * min(left_s, _LONGEST_PAUSE_S))
            if hung_up or self._is_stale(blockers, heeds_layout):
                self._pause_s = _FIRST_PAUSE_S
                self.close()
                return

    def close(self) -> None:
        """Hang up on all."""
        while self._open:
            self._open.popitem()[1].close()

    def _is_stale(self, blockers: Sequence[Blocker], heeds_layout: bool) -> bool:
        """The kernel tells only its parent that a process has been stopped."""
        before, self._layout = self._layout, last_change(self._host)
        stopped = any(is_stopped(one.pid) for one in blockers if isinstance(one, Waiter))
        return stopped or (heeds_layout and self._layout != before)
