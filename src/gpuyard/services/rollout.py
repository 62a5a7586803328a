"""Making the node match the file, step by step."""

import signal
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass

from gpuyard.driver.node import Node
from gpuyard.fitting.workflow import FitInputs
from gpuyard.host import log
from gpuyard.host.signals import noting_stops
from gpuyard.mig.plan.steps import Goal
from gpuyard.model.errors import GpuyardError
from gpuyard.model.lease import Holder
from gpuyard.model.units import counted
from gpuyard.run.job import Job
from gpuyard.run.start import preview_on
from gpuyard.services.difference import Change, Difference, key_of, named
from gpuyard.services.places import gpus_kept, places_kept
from gpuyard.services.progress import Progress
from gpuyard.services.replicas import CouldNotStart, Interrupted, Replicas
from gpuyard.services.running import stop_replicas
from gpuyard.services.screen import Screen
from gpuyard.services.up import Step, Steps, UpPlan, gpus_of_file
from gpuyard.services.wanted import Options, Wanted
from gpuyard.ui.terminal import plain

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
        with noting_stops() as stops:
            project, follows = self.inputs.project, not self.detach
            self._replicas = Replicas(
                self.node, project, self._screen, stops, follows, self.limit_s
            )
            self._progress = Progress(
                self._replicas, self._screen, self.wanted, self.difference, self.detach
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
            self._screen.tell(f"error: {error}\n{self._progress.what_runs()}")
            code = error.exit_code
        self.unlock()
        code = code or int(not self._progress.report_readiness())
        if self.detach:
            return code
        if code and (left := self._replicas.own()):
            self._screen.tell(f"Ctrl-C stops the {counted(len(left), 'replica')} started here.")
        ends = self._replicas.await_ends(self._progress.told)
        return code or int(any(record.has_failed for record in ends))

    def _after_signal(self, number: int) -> int:
        self._replicas.abandon_starts()
        if self.detach:
            self._screen.tell(
                f"Interrupted. {self._progress.what_runs()}\nRun `up` again to go on."
            )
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
        leaving = self.difference.leaving if new or changed else ()
        with gpus_kept(self.inputs, leaving) as keep_gpus:
            self._stop(self.difference.surplus)
            while new or changed:
                inputs = self.inputs if step else self.inputs.read_again(self.node)
                keep_gpus(inputs)
                step = step or steps.next(inputs, new, changed)
                if step.change and gate and not is_open:
                    self._progress.require_ready(gate, watch_s)  # and then choose again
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
        self._progress.require_ready(gate, 0)

    def _has_failed_before(self, workloads: Collection[str]) -> bool:
        """As these are defined now."""
        wanted = {one.key: one.definition.digest for one in self.wanted if one.key[0] in workloads}
        last = [one for one in self._replicas.records.every() if one.ended and one.has_failed]
        restarted = [key_of(one) for one in self.difference.current if one.restarts]
        return any(wanted.get(one.key) == one.definition for one in last) or any(
            key in wanted for key in restarted
        )

    def _rehearse(self, job: Job, then: FitInputs) -> None:
        preview_on(self.node, job, then.found, then.leases, lambda _: None)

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
        try:
            with places_kept(inputs, (), step.starts):
                self._replicas.start(
                    [one for one in step.starts if one.wanted.key not in later_keys]
                )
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
        with places_kept(inputs, [change.old], step.starts):
            stop_replicas(self.node.host, [change.old])
            if step.goal:
                self.partition(step.goal)
            self._replicas.start(step.starts)

    def _stop(self, holders: Sequence[Holder]) -> None:
        if holders:
            self._screen.tell(f"Stopping {counted(len(holders), 'replica')}.")
            stop_replicas(self.node.host, holders)
