"""Making the node match the file, step by step, and saying how that went."""

import os
import signal
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

from gpuyard.driver.node import Node
from gpuyard.fitting.workflow import FitInputs
from gpuyard.host import log
from gpuyard.host.leases import ticket
from gpuyard.host.signals import noting_stops
from gpuyard.mig.plan.steps import Goal
from gpuyard.model.errors import GpuyardError
from gpuyard.model.gpu import usable_devices
from gpuyard.model.lease import Holder, WaitRequest
from gpuyard.model.units import counted
from gpuyard.run.job import Job
from gpuyard.run.start import preview_on
from gpuyard.services.difference import Change, Difference, key_of, named
from gpuyard.services.logs import last_lines
from gpuyard.services.records import Key, Record
from gpuyard.services.replicas import CouldNotStart, Interrupted, Replicas
from gpuyard.services.running import stop_replicas
from gpuyard.services.screen import Screen
from gpuyard.services.up import Start, Step, Steps, UpPlan, gpus_of_file
from gpuyard.services.up_view import names
from gpuyard.services.wanted import Options, Wanted
from gpuyard.ui.terminal import plain

_LAST_LINES = 8
# How long a replacement must stay ready before the next, and the first if its like has failed.
_WATCH_S, _WARY_S = 1.0, 15.0


@dataclass
class Rollout:
    """`first` is the first step, where that is known. `partition` changes the node to a goal.

    `unlock` is called once nothing more will be started. Unless it is to `detach`, it then stays.
    """

    node: Node
    inputs: FitInputs
    wanted: Sequence[Wanted]
    difference: Difference
    plan: UpPlan
    options: Options
    first: Step | None
    partition: Callable[[Goal], None]
    unlock: Callable[[], None]
    detach: bool
    limit_s: float

    def run(self) -> int:
        """The exit code."""
        self._screen = Screen(max(len(plain(named(one.key))) for one in self.wanted))
        self._told: list[Key] = []
        self._place = ExitStack()
        with noting_stops() as stops:
            project, follows = self.inputs.project, not self.detach
            self._replicas = Replicas(
                self.node, project, self._screen, stops, follows, self.limit_s
            )
            try:
                code = self._bring_up_and_stay()
            except Interrupted:
                code = self._after_signal(stops[0] if stops else signal.SIGINT)
        self._screen.close(waits=not stops)
        return code

    def _bring_up_and_stay(self) -> int:
        code = 0
        try:
            self._match()
        except GpuyardError as error:
            self._replicas.abandon_starts()
            self._screen.tell(f"error: {error}\n{self._what_runs()}")
            code = error.exit_code
        self.unlock()
        code = code or int(not self._report_readiness())
        if self.detach:
            return code
        if code and (left := self._replicas.own()):
            self._screen.tell(f"Ctrl-C stops the {counted(len(left), 'replica')} started here.")
        ends = self._replicas.await_ends(self._told)
        return code or int(any(record.has_failed for record in ends))

    def _after_signal(self, number: int) -> int:
        self._replicas.abandon_starts()
        if self.detach:
            self._screen.tell(f"Interrupted. {self._what_runs()}\nRun `up` again to go on.")
            return 128 + number
        self._stop(self._replicas.own())
        return 0

    def _match(self) -> None:
        new, changed, step = self.difference.new, list(self.difference.changed), self.first
        steps = Steps(self.plan, self.options, gpus_of_file(self.inputs), self._rehearse)
        # The replicas that must be ready before another is taken away.
        rolling = {change.wanted.workload.name for change in changed}
        gate = [key for key in map(key_of, self.difference.current) if key[0] in rolling]
        watch_s, is_open = _WARY_S if self._has_failed_before(rolling) else _WATCH_S, False
        if changed and not self.detach:
            self._screen.tell("Without --detach, Ctrl-C stops the replacements too.")
        with self._place, self._gpus_kept() as keep_gpus:
            self._stop(self.difference.surplus)
            while new or changed:
                inputs = self.inputs if step else self.inputs.read_again(self.node)
                keep_gpus(inputs)
                step = step or steps.next(inputs, new, changed)
                if step.change and gate and not is_open:
                    self._require_ready(gate, watch_s)  # and then choose again
                    watch_s, is_open = _WATCH_S, True
                elif step.change:
                    self._replace(step, step.change, inputs)
                    changed.remove(step.change)
                    gate, is_open = [*gate, step.change.wanted.key], False
                else:
                    self._start_new(step, inputs)
                    gate += [one.key for one in new if one.workload.name in rolling]
                    new, is_open = [], False
                step = None
        self.unlock()
        self._require_ready(gate, 0)

    def _has_failed_before(self, workloads: Collection[str]) -> bool:
        """As these are defined now."""
        wanted = {one.key: one.definition.digest for one in self.wanted if one.key[0] in workloads}
        last = [one for one in self._replicas.records.every() if one.ended and one.has_failed]
        restarted = [key_of(one) for one in self.difference.current if one.restarts]
        return any(wanted.get(one.key) == one.definition for one in last) or any(
            key in wanted for key in restarted
        )

    @contextmanager
    def _gpus_kept(self) -> Iterator[Callable[[FitInputs], None]]:
        """What replicas leave may be needed by later ones, so waiting jobs do not get it yet.

        The function given takes in the slices that these GPUs have by now.
        """
        jobs = self.inputs.leases.jobs(usable_devices(self.inputs.found))
        leaving = [one for one in self.difference.leaving if not one.background]
        gpus = {device.gpu.index for holder in leaving for device in jobs.get(holder, ())}
        with ticket(self.node.host, WaitRequest(uid=self.inputs.uid)) as place:
            place.number = 1  # behind drains only

            def keep(inputs: FitInputs) -> None:
                devices = [one for one in usable_devices(inputs.found) if one.gpu.index in gpus]
                if devices and self.difference.to_start:
                    place.want(devices, "the GPUs of its rollout")

            keep(self.inputs)
            yield keep

    def _rehearse(self, job: Job, then: FitInputs) -> None:
        preview_on(self.node, job, then.found, then.leases, lambda _: None)

    def _keep_place(
        self, inputs: FitInputs, leaving: Sequence[Holder], coming: Sequence[Start]
    ) -> None:
        """Until `_place` is closed, the head of the queue keeps others off their devices."""
        devices = usable_devices(inputs.found)
        jobs = {holder.job for holder in leaving if not holder.background}
        kept = [
            d for one, some in inputs.leases.jobs(devices).items() if one.job in jobs for d in some
        ]
        labels = {part.device for start in coming if start.job.passes_queue for part in start.place}
        if kept := [*kept, *(device for device in devices if device.label in labels)]:
            request = WaitRequest(uid=inputs.uid, waking=os.getpid(), keeps_place=True)
            self._place.enter_context(ticket(self.node.host, request)).want(
                kept, "a replica's place"
            )

    def _start_new(self, step: Step, inputs: FitInputs) -> None:
        """All or none. Those that take turns could not wake while the place is kept."""
        first_in_turn = {one.place[0].gpu: one for one in reversed(step.starts) if one.in_turn}
        later = [
            one
            for one in step.starts
            if not one.place or (one.in_turn and one is not first_in_turn[one.place[0].gpu])
        ]
        keys, later_keys = ({one.wanted.key for one in some} for some in (step.starts, later))
        if step.goal:
            self.partition(step.goal)
        self._keep_place(inputs, (), step.starts)
        try:
            self._replicas.start([one for one in step.starts if one.wanted.key not in later_keys])
            self._place.close()
            self._replicas.start(later)
        except CouldNotStart:
            self._replicas.abandon_starts()
            self._stop([holder for holder in self._replicas.own() if key_of(holder) in keys])
            raise

    def _replace(self, step: Step, change: Change, inputs: FitInputs) -> None:
        self._screen.tell(f"Replacing {named(change.wanted.key)}.")
        with suppress(OSError):
            line = f"gpuyard: replacing it, for a change of {', '.join(change.keys)}.\n"
            log.append(self._replicas.records.log_of(change.wanted.key), line.encode())
        self._keep_place(inputs, [change.old], step.starts)
        stop_replicas(self.node.host, [change.old])
        if step.goal:
            self.partition(step.goal)
        self._replicas.start(step.starts)
        self._place.close()

    def _stop(self, holders: Sequence[Holder]) -> None:
        if holders:
            self._screen.tell(f"Stopping {counted(len(holders), 'replica')}.")
            stop_replicas(self.node.host, holders)

    def _require_ready(self, keys: Collection[Key], watch_s: float) -> None:
        """And that they stay so for `watch_s`."""
        if not (problems := self._problems(keys, self._replicas.await_ready(keys), strict=True)):
            failing = self._replicas.failing_again(keys, watch_s)
            problems = f"{names(failing)}: ready, but then failed." if failing else ""
            problems = problems or self._problems(keys, (), strict=True)
        if problems:
            raise GpuyardError(f"{problems}\nThe rollout has stopped.")

    def _report_readiness(self) -> bool:
        """Whether all is well. In the foreground, a replica that has ended well is no fault."""
        started = self._replicas.started
        keys = [*started, *(map(key_of, self.difference.current) if self.detach else ())]
        late = self._replicas.await_ready(keys)
        if problems := self._problems([*keys, *self._replicas.left_out], late, strict=self.detach):
            self._screen.tell(f"error: {problems}\n{self._what_runs()}")
            return False
        running = self._replicas.running()
        if count := len(started) if self.detach else sum(key in running for key in started):
            stopping = "`gpuyard down` stops them." if self.detach else "Ctrl-C stops them."
            self._screen.tell(f"Started {counted(count, 'replica')}. {stopping}")
        elif self.detach and not self.difference.surplus:
            self._screen.tell("Every replica runs already.")
        return True

    def _problems(self, keys: Collection[Key], late: Sequence[Key], strict: bool) -> str:
        """If `strict`, it is also one that a replica was stopped, or ended before it served."""
        left_out = self._replicas.left_out
        lines = [self._replicas.lateness(late)] if late else []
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
        self._told += [record.key for record in failed]
        if self.detach and (shown := [*(record.key for record in failed), *late][:1]):
            last = last_lines(self._replicas.records.log_of(shown[0]), _LAST_LINES)
            lines += [f"The end of the log of {named(shown[0])}:", *(f"  {one}" for one in last)]
        return "\n".join(lines)

    def _ended(self, keys: Collection[Key]) -> list[Record]:
        running, records = self._replicas.running(), self._replicas.records
        return [
            records.read(one.key) or one.record
            for one in self.wanted
            if one.key in keys and one.key not in running
        ]

    def _what_runs(self) -> str:
        running, others = self._replicas.running(), set(map(key_of, self.difference.others))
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
