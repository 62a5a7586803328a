"""How far `up` has come: whether its replicas are ready, and what to say of those that are not."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from gpuyard.model.errors import GpuyardError
from gpuyard.model.units import counted
from gpuyard.services.difference import Difference, key_of, named
from gpuyard.services.logs import last_lines
from gpuyard.services.records import Key, Record
from gpuyard.services.replicas import Replicas
from gpuyard.services.screen import Screen
from gpuyard.services.up_view import names
from gpuyard.services.wanted import Wanted

_LAST_LINES = 8


@dataclass
class Progress:
    """`told` has the replicas whose ends it has reported."""

    replicas: Replicas
    screen: Screen
    wanted: Sequence[Wanted]
    difference: Difference
    detach: bool
    told: list[Key] = field(default_factory=list)

    def require_ready(self, keys: Collection[Key], watch_s: float) -> None:
        """Raise unless these become ready, and stay so for `watch_s`."""
        if not (problems := self._problems(keys, self.replicas.await_ready(keys), strict=True)):
            failing = self.replicas.failing_again(keys, watch_s)
            problems = f"{names(failing)}: ready, but then failed." if failing else ""
            problems = problems or self._problems(keys, (), strict=True)
        if problems:
            raise GpuyardError(f"{problems}\nThe rollout has stopped.")

    def report_readiness(self) -> bool:
        """Whether all is well. In the foreground, a replica that has ended well is no fault."""
        started = self.replicas.started
        keys = [*started, *(map(key_of, self.difference.current) if self.detach else ())]
        late = self.replicas.await_ready(keys)
        if problems := self._problems([*keys, *self.replicas.left_out], late, strict=self.detach):
            self.screen.tell(f"error: {problems}\n{self.what_runs()}")
            return False
        running = self.replicas.running()
        if count := len(started) if self.detach else sum(key in running for key in started):
            stopping = "`gpuyard down` stops them." if self.detach else "Ctrl-C stops them."
            self.screen.tell(f"Started {counted(count, 'replica')}. {stopping}")
        elif self.detach and not self.difference.surplus:
            self.screen.tell("Every replica runs already.")
        return True

    def _problems(self, keys: Collection[Key], late: Sequence[Key], strict: bool) -> str:
        """If `strict`, it is also one that a replica was stopped, or ended before it served."""
        left_out = self.replicas.left_out
        lines = [self.replicas.lateness(late)] if late else []
        lines += [
            f"{named(key)} is left out, since {left_out[key]}" for key in keys if key in left_out
        ]
        serving = {one.key for one in self.wanted if one.definition.port}
        failed = [
            record
            for record in self._ended([key for key in keys if key not in left_out])
            if record.has_failed or (strict and (record.was_stopped or record.key in serving))
        ]
        lines += [f"{named(record.key)} {record}." for record in failed]
        self.told += [record.key for record in failed]
        if self.detach and (shown := [*(record.key for record in failed), *late][:1]):
            last = last_lines(self.replicas.records.log_of(shown[0]), _LAST_LINES)
            lines += [f"The end of the log of {named(shown[0])}:", *(f"  {one}" for one in last)]
        return "\n".join(lines)

    def _ended(self, keys: Collection[Key]) -> list[Record]:
        running, records = self.replicas.running(), self.replicas.records
        return [
            records.read(one.key) or one.record
            for one in self.wanted
            if one.key in keys and one.key not in running
        ]

    def what_runs(self) -> str:
        """The file's replicas, by their state."""
        running, others = self.replicas.running(), set(map(key_of, self.difference.others))
        earlier = {change.old.job for change in self.difference.changed}
        groups: dict[str, list[Key]] = {}
        for one in self.wanted:
            holder, state = running.get(one.key), "Not running"
            if holder and holder.job in earlier:
                state = "Running as before"
            elif holder:
                state = "Ready" if holder.phase == "ready" else "Not ready yet"
            if one.key not in others:
                groups.setdefault(state, []).append(one.key)
        return " ".join(f"{state}: {names(keys)}." for state, keys in groups.items())
