"""A job's CUDA processes, as the preloaded library's agent in each reports them."""

import socket
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass

from gpuyard.host.leases import is_stopped
from gpuyard.host.socket_names import peer_pid
from gpuyard.model.units import GIB, MIB, format_size
from gpuyard.run.parking.protocol import IDLENESS_UNKNOWN, OBSTACLES, ORDER, REPORT, Report, Verb

_LEAST_GROWTH_BYTES = 256 * MIB  # a process that works may have allocated since it reported
_MOST_FIXED_BYTES = GIB


@dataclass
class _Agent:
    pid: int
    report: Report
    unanswered: int = 0


class Agents:
    """`failures` has the results of the last order that were not 0. `pids_seen` keeps the ended.

    `worked_at` is when one last worked or moved its memory.
    """

    def __init__(self, listener: socket.socket) -> None:
        self.failures: list[int] = []
        self.worked_at = time.monotonic()
        self.pids_seen: set[int] = set()
        self._listener, self._worked = listener, False
        self._agents: dict[socket.socket, _Agent] = {}
        self._pages: tuple[Verb, Sequence[int]] | None = None

    @property
    def sockets(self) -> list[socket.socket]:
        """Those that bring news."""
        return [self._listener, *self._agents]

    @property
    def reports(self) -> dict[int, Report]:
        """By pid."""
        return {agent.pid: agent.report for agent in self._agents.values()}

    @property
    def are_at_it(self) -> bool:
        """Whether any has an order to answer. One that is stopped answers once it goes on."""
        return any(one.unanswered and not is_stopped(one.pid) for one in self._agents.values())

    @property
    def want_to_go_on(self) -> bool:
        """Whether any waits at its gate, and is not stopped."""
        return any(one.report.waits and not is_stopped(one.pid) for one in self._agents.values())

    @property
    def are_awaited(self) -> bool:
        """Whether it would matter that one is stopped or continued, of which nothing tells."""
        return any(one.unanswered or one.report.waits for one in self._agents.values())

    @property
    def tell_idleness(self) -> bool:
        """Whether each can see its work in flight."""
        return all(report.obstacle not in IDLENESS_UNKNOWN for report in self.reports.values())

    @property
    def obstacle(self) -> str | None:
        """What keeps one of them from being parked."""
        for report in self.reports.values():
            if report.obstacle in OBSTACLES:
                return OBSTACLES[report.obstacle]
            if report.fixed_bytes > _MOST_FIXED_BYTES:
                return (
                    f"too much of its memory cannot move: {format_size(report.fixed_bytes)} is in "
                    "small blocks, from cudaMallocAsync, or shared with other processes"
                )
        return None

    @property
    def movable_bytes(self) -> int:
        """What a parking moves."""
        return sum(report.movable_bytes for report in self.reports.values())

    @property
    def unpinned_bytes(self) -> int:
        """The part of that for which the host has no room yet."""
        return sum(report.unpinned_bytes for report in self.reports.values())

    @property
    def bytes_to_pin(self) -> int:
        """The most new host memory that an order to park allows."""
        return sum(map(_allowance, self.reports.values()))

    def read(self, ready: Collection[int]) -> None:
        """Take in the news on these descriptors."""
        for connection in [one for one in self._agents if one.fileno() in ready]:
            self._read(connection)
        with suppress(OSError):
            while self._listener.fileno() in ready:
                connection = self._listener.accept()[0]
                connection.setblocking(False)
                self._agents[connection] = _Agent(peer_pid(connection), Report())
                self.pids_seen.add(self._agents[connection].pid)
                self._send_pages(connection)

    def have_worked(self) -> bool:
        """Since this was last asked. A stopped process cannot say that it has ceased to."""
        now = any(report.busy and not is_stopped(pid) for pid, report in self.reports.items())
        worked, self._worked = self._worked, False
        return worked or now

    def order(self, verb: Verb) -> None:
        """To all whom it concerns."""
        self.failures = []
        for connection, agent in self._agents.items():
            if verb == Verb.WAKE and not (agent.report.closed or agent.unanswered):
                continue
            with suppress(OSError):
                connection.send(ORDER.pack(verb, _allowance(agent.report)), socket.MSG_NOSIGNAL)
            agent.unanswered += 1

    def show_pages(self, verb: Verb, files: Sequence[int]) -> None:
        """To all, and to those that come later. The files must stay open until the next call."""
        self._pages = verb, files
        for connection in self._agents:
            self._send_pages(connection)

    def _send_pages(self, connection: socket.socket) -> None:
        if self._pages:
            verb, files = self._pages
            with suppress(OSError):
                socket.send_fds(connection, [ORDER.pack(verb, 0)], files)

    def _read(self, connection: socket.socket) -> None:
        agent = self._agents[connection]
        try:
            while len(data := connection.recv(REPORT.size + 1)) == REPORT.size:
                was_busy, agent.report = agent.report.busy, Report(*REPORT.unpack(data))
                self._worked |= bool(was_busy or agent.report.busy)
                if was_busy or agent.report.busy or agent.report.is_answer:
                    self.worked_at = time.monotonic()
                if agent.report.is_answer and agent.unanswered:
                    agent.unanswered -= 1
                    if agent.report.result and not agent.unanswered:
                        self.failures.append(agent.report.result)
        except BlockingIOError:
            return
        except OSError:
            pass
        del self._agents[connection]
        connection.close()


def _allowance(report: Report) -> int:
    growth = max(_LEAST_GROWTH_BYTES, report.movable_bytes // 10) if report.busy else 0
    return min(2**59, report.unpinned_bytes + growth)
