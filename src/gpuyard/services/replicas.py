"""The replicas that one `up` starts and waits for, as it sees them."""

import os
import select
import socket
import time
from collections.abc import Collection, Iterable, Sequence
from contextlib import ExitStack

from gpuyard.driver.node import Node
from gpuyard.fitting.project import Project
from gpuyard.host.leases import keeper_address
from gpuyard.host.socket_names import connect
from gpuyard.model.errors import GpuyardError
from gpuyard.model.lease import Holder
from gpuyard.model.units import format_duration
from gpuyard.services.difference import key_of, named
from gpuyard.services.records import Key, Record, Records
from gpuyard.services.running import replicas_of
from gpuyard.services.screen import Screen
from gpuyard.services.starter import Starter
from gpuyard.services.up import Start
from gpuyard.services.up_view import names

_TICK_S, _QUIET_TICK_S = 0.05, 0.2
_FIRST_TELL_S, _TELL_EVERY_S = 10.0, 60.0
_MOST_STARTERS = 8


class Interrupted(Exception):
    """By SIGINT or SIGTERM."""


class CouldNotStart(GpuyardError):
    """A replica got no device, or its program cannot be run."""


class Replicas:
    """`started` has those that this command has launched, and `left_out` why others were not.

    It `follows` their logs, and waits up to `limit_s` for one to be ready. A signal in `stops`
    raises Interrupted from any wait.
    """

    def __init__(
        self,
        node: Node,
        project: Project,
        screen: Screen,
        stops: Sequence[int],
        follows: bool,
        limit_s: float,
    ) -> None:
        self.started: list[Key] = []
        self.left_out: dict[Key, str] = {}
        self.records = Records(node.host, project.id)
        self._node, self._project, self._screen, self._stops = node, project, screen, stops
        self._follows, self._limit_s = follows, limit_s
        self._starters: dict[Starter, Start] = {}
        self._pids: set[int | None] = set()
        self._warned: set[str] = set()
        self._restarts: dict[str | None, int] = {}
        self._last_in_turn: dict[int, Key] = {}

    def running(self) -> dict[Key, Holder]:
        """Those of the file that any `up` has started."""
        holders = replicas_of(self._node.host, self._project)
        return {key_of(one): one for one in holders if one.manager == "up"}

    def own(self) -> list[Holder]:
        """Those of them that this one has."""
        return [holder for holder in self.running().values() if holder.starter in self._pids]

    def start(self, starts: Sequence[Start]) -> None:
        """Side by side, but one at a time on a GPU. Those in the background follow the others.

        Where they take turns, each follows once the last is ready, so that no two load at once.
        """
        waiting = list(starts)
        most = min(_MOST_STARTERS, len(os.sched_getaffinity(0)))
        deadline = time.monotonic() + self._limit_s
        while waiting or self._starters:
            loading = self.unready(self._last_in_turn.values())
            taken = {gpu for gpu, key in self._last_in_turn.items() if key in loading}
            start = next((one for one in waiting if self._may_start(one, waiting, taken)), None)
            if start and len(self._starters) < most:
                self._require_not_stopped(self.started[-1:])
                waiting.remove(start)
                self._launch(start)
                self._last_in_turn |= (
                    {start.place[0].gpu: start.wanted.key} if start.in_turn else {}
                )
                deadline = time.monotonic() + self._limit_s
            elif loading and time.monotonic() > deadline:
                raise GpuyardError(self.lateness(loading))
            else:
                self._wait(_TICK_S)

    def await_ready(self, keys: Collection[Key]) -> list[Key]:
        """Until each is ready or has ended. Gives those that are neither when the time is up."""
        began = time.monotonic()
        tell_at = began + _FIRST_TELL_S
        while (unready := self.unready(keys)) and time.monotonic() < began + self._limit_s:
            if time.monotonic() > tell_at:
                tell_at += _TELL_EVERY_S
                self._screen.tell(f"Waiting for {names(unready)} to be ready.")
            self._wait(_TICK_S if time.monotonic() < began + _FIRST_TELL_S else _QUIET_TICK_S * 2)
        return unready

    def failing_again(self, keys: Collection[Key], for_s: float) -> list[Key]:
        """Those that have been restarted since they were first seen here, or are within `for_s`."""
        deadline = time.monotonic() + for_s
        while True:
            there = {key: holder for key, holder in self.running().items() if key in keys}
            failing = [
                key
                for key, holder in there.items()
                if holder.phase != "ready"
                or self._restarts.setdefault(holder.job, holder.restarts) != holder.restarts
            ]
            if failing or time.monotonic() >= deadline:
                return failing
            self._wait(_QUIET_TICK_S)

    def await_ends(self, told: Collection[Key]) -> list[Record]:
        """Until all that this command has started have ended for good. Says how, unless `told`."""
        ends: dict[Key, Record | None] = {}
        while True:
            own = {key_of(holder): holder for holder in self.own()}
            for key in (key for key in self.started if key not in own and key not in ends):
                ends[key] = record = self.records.read(key) or Record(
                    file="", workload=key[0], replica=key[1]
                )
                if not record.ended and key in self.running():
                    ends[key] = None
                if key not in told:
                    self._screen.tell(
                        f"{named(key)} {ends[key] or 'was replaced by another `up`'}."
                    )
            if not own:
                return list(filter(None, ends.values()))
            with ExitStack() as stack:
                made = [connect(self._node.host, keeper_address(one)) for one in own.values()]
                keepers = [stack.enter_context(connection) for connection in made if connection]
                while not self._wait(_QUIET_TICK_S, keepers) and all(made):
                    pass

    def abandon_starts(self) -> None:
        """Those that have been launched run on."""
        while self._starters:
            self._starters.popitem()[0].kill()

    def lateness(self, keys: Iterable[Key]) -> str:
        """Why it waits no longer."""
        return (
            f"{names(keys)}: not ready after {format_duration(self._limit_s)}, and still starting. "
            "Check `port` and `ready`, or raise --timeout."
        )

    def unready(self, keys: Collection[Key]) -> list[Key]:
        """Those of them that run, or are being started, and are not ready."""
        running = self.running() if keys else {}
        launching = {start.wanted.key for start in self._starters.values()}
        return [k for k in keys if k in launching or (k in running and running[k].phase != "ready")]

    def _require_not_stopped(self, keys: Iterable[Key]) -> None:
        for record in filter(None, map(self.records.read, keys)):
            if record.was_stopped:
                raise GpuyardError(f"{named(record.key)} was stopped, so no more are started.")

    def _may_start(self, start: Start, waiting: Sequence[Start], loading: set[int]) -> bool:
        if not start.place:
            return not self._starters and start is waiting[0]
        busy = {one.gpu for other in self._starters.values() for one in other.place}
        if start.in_turn:
            # Those with a room of their own take it first.
            busy |= loading | {one.place[0].gpu for one in waiting if one.place and not one.in_turn}
        return all(one.gpu not in busy for one in start.place)

    def _launch(self, start: Start) -> None:
        key = start.wanted.key
        if self._follows:
            self._screen.follow(named(key), self.records.log_of(key))
        starter = Starter(self._node, start.job, self.records, start.wanted.record)
        self._starters[starter] = start
        self._pids.add(starter.pid)

    def _wait(self, limit_s: float, sockets: Sequence[socket.socket] = ()) -> Collection[int]:
        """Show what is new, and hear the starters. Gives the descriptors that have news."""
        if self._stops:
            raise Interrupted
        poll = select.poll()
        for descriptor in (*(s.fileno() for s in self._starters), *(s.fileno() for s in sockets)):
            poll.register(descriptor, select.POLLIN)
        ready = dict(poll.poll(0 if self._screen.show() else 1000 * limit_s))
        for starter in [one for one in self._starters if one.fileno() in ready]:
            starter.read()
            if starter.is_done:
                self._take_in(starter, self._starters.pop(starter))
        return ready

    def _take_in(self, starter: Starter, start: Start) -> None:
        key = start.wanted.key
        for warning in () if self._follows else set(starter.warnings) - self._warned:
            self._warned.add(warning)
            self._screen.tell(f"warning: {named(key)}: {warning.removeprefix('warning: ')}")
        if starter.is_taken:
            self._screen.tell(f"{named(key)} is left to another command, which is starting it.")
        elif starter.failure is None:
            self.started.append(key)
        elif start.place:
            raise CouldNotStart(f"{named(key)} could not start: {starter.failure}")
        else:  # one that finds nothing to borrow is no reason to stop the others
            self.left_out[key] = starter.failure
