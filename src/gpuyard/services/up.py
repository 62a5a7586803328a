"""The decisions of `up`: where replicas go, what must change first, and which step comes next."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from gpuyard.fitting.background import never_placed, require_background_placed
from gpuyard.fitting.needs import Assignment
from gpuyard.fitting.view import assignment_lines, background_lines, fit_lines
from gpuyard.fitting.workflow import FitInputs
from gpuyard.host.ports import Listener
from gpuyard.mig.config.config_goal import layouts_goal
from gpuyard.mig.plan.steps import Goal
from gpuyard.model.caps import soft_capacity_bytes
from gpuyard.model.errors import BadInput, GpuyardError
from gpuyard.model.gpu import Device, usable_devices
from gpuyard.run.fairness.busy import Busy
from gpuyard.run.fairness.quota import Quota
from gpuyard.run.job import Job
from gpuyard.services.difference import Change, Difference, named
from gpuyard.services.records import Key
from gpuyard.services.replica import Replica, by_replica, placed
from gpuyard.services.wanted import Definition, Options, Wanted
from gpuyard.ui.terminal import plain

_ROOM_S = 60.0  # for which a replica waits while others of its file have its room


@dataclass(frozen=True)
class UpPlan:
    """Where replicas run and are to run, the change that they need first, and all that in words.

    `in_turns` is as in a `Fit`.
    """

    assignments: Sequence[Assignment]
    goal: Goal | None
    lines: list[str]
    in_turns: Collection[int] = ()

    @property
    def missing(self) -> list[Assignment]:
        """The places of those that do not run."""
        return [one for one in self.assignments if not one.running]


class Start(NamedTuple):
    """A replica in its `place`, which one in the background lacks. It may take turns there."""

    wanted: Wanted
    job: Job
    place: Replica
    in_turn: bool


class Step(NamedTuple):
    """Replicas to start side by side, or one in the place of a `change`, once `goal` is met."""

    starts: list[Start]
    goal: Goal | None = None
    change: Change | None = None


def gpus_of_file(inputs: FitInputs) -> frozenset[int]:
    """Where its replicas are. There, one may follow another although other jobs wait."""
    jobs = inputs.leases.jobs(usable_devices(inputs.found))
    own = (one for one in jobs if inputs.project.started(one, inputs.uid) and not one.background)
    return frozenset(device.gpu.index for holder in own for device in jobs[holder])


def plan_up(inputs: FitInputs, options: Options, own_gpus: Collection[int]) -> UpPlan:
    """Without the devices that are promised to jobs that wait."""
    promised = inputs.promised(but_on=own_gpus)
    try:
        return _plan(inputs.with_taken(promised) if promised else inputs, options)
    except GpuyardError as error:
        if isinstance(error, BadInput):
            raise
        holders = (h for h in inputs.leases.all_holders if not h.background)
        others = [str(one) for one in holders if not inputs.project.started(one, inputs.uid)]
        lines = [str(error), *(f"In the way: {one}" for one in others[:3])]
        if labels := ", ".join(device.label for device in promised):
            lines.append(f"Device {labels} is promised to a job that waits.")
        raise GpuyardError("\n".join(lines)) from None


def _plan(inputs: FitInputs, options: Options) -> UpPlan:
    """Slices that exist are used as they are. Else only the GPUs that get replicas are changed."""
    soft, headroom, keep_whole, *_ = options
    present = None if soft else inputs.without_a_change(headroom)
    sizes = list(map(soft_capacity_bytes, usable_devices(inputs.gpus)))
    if present is not None and not any(never_placed(one, sizes) for one in inputs.background):
        every = sorted([*inputs.running, *present], key=lambda one: one.gpu)
        return UpPlan(every, None, assignment_lines(every) + background_lines(inputs.background))
    plan = inputs.fit(soft, headroom, keep_whole)
    require_background_placed(plan, inputs.gpus)
    if soft:
        return UpPlan(plan.assignments, None, fit_lines(plan), plan.in_turns)
    layouts = {one.gpu: plan.layouts[one.gpu] for one in plan.assignments if not one.running}
    lines = assignment_lines(plan.assignments) + background_lines(plan.background)
    lines += [f"note: {plain(note)}" for note in plan.notes]
    return UpPlan(plan.assignments, layouts_goal(layouts), lines)


def require_quota(plan: UpPlan, inputs: FitInputs, limit: float | None) -> None:
    """Before any change, since a replica that is refused would stop all the others."""
    quota, more = Quota(inputs.leases, inputs.gpus, inputs.uid, limit), 0.0
    for gpu in inputs.gpus:
        here = [one for one in plan.missing if one.gpu == gpu.index]
        if slices := sum(one.slot.profile.slices for one in here if one.slot.profile):
            more += slices / max((profile.slices for profile in gpu.profiles), default=7)
        else:
            more += quota.added_on(Device(gpu), [one.caps for one in here])
    if more:
        quota.require_room_for(more, "the replicas to start")


def require_ports(
    difference: Difference,
    ours: Sequence[Definition],
    listening: Sequence[Listener],
    other_files: Sequence[str],
) -> None:
    """Refuse a port that is taken, unless by a replica of this file. It would only seem ready."""
    own = {definition.port for definition in ours}
    for one in difference.to_start:
        port, address = one.definition.port, one.workload.listen
        if port not in own and any(it.port == port and it.overlaps(address) for it in listening):
            raise GpuyardError(
                f"{named(one.key)} cannot start: port {port} is taken, and nothing was changed. "
                f"Give it another, or end what `ss -ltnp` shows there."
                + "".join(
                    f"\nIt may be a replica of {file}; see `gpuyard down`."
                    for file in other_files[:3]
                )
            )


def starts_of(plan: UpPlan, wanted: Sequence[Wanted], own_gpus: Collection[int]) -> list[Start]:
    """In the order of `wanted`, with those in the background last."""
    places = {(one[0].workload.name, one[0].replica): one for one in by_replica(plan.assignments)}
    parking = {one.gpu for one in plan.assignments if one.caps and one.workload.parks}
    starts = []
    for one in sorted(wanted, key=lambda one: one.workload.background):
        place = places.get(one.key, ())
        job = placed(one.job, place) if place else one.job
        # Those that take turns may follow each other for minutes.
        if any(part.gpu in own_gpus or part.gpu in plan.in_turns for part in place):
            job = replace(job, passes_queue=True)
        if place and place[0].gpu in parking:
            job = replace(job, wait_s=_ROOM_S)
        in_turn = one.workload.parks and any(part.gpu in plan.in_turns for part in place)
        starts.append(Start(one, job, place, in_turn))
    return starts


class Steps(NamedTuple):
    """The way to the plan that was `shown`.

    `rehearse` raises if a job would not be let in on a node that is as the inputs say.
    """

    shown: UpPlan
    options: Options
    own_gpus: Collection[int]
    rehearse: Callable[[Job, FitInputs], None]

    def next(self, inputs: FitInputs, new: Sequence[Wanted], changed: Sequence[Change]) -> Step:
        """The new replicas if they can start, since those take nothing away. Else a replacement."""
        ports = {change.port: change.wanted.key for change in changed if change.port}
        errors = []
        for change in [*[None] * bool(new), *changed]:
            try:
                _require_own_ports([change.wanted] if change else new, ports)
                return self._replacement(inputs, change) if change else self._new(inputs, new)
            except GpuyardError as error:
                errors.append(error)
        if not changed:
            raise errors[0]
        cause = errors[0].cause if isinstance(errors[0], Busy) else errors[0]
        raise GpuyardError(
            f"no replica can be started or replaced by itself: {cause}\n"
            "If they are in each other's way, run `gpuyard down`, and then `up`."
        )

    def _new(self, inputs: FitInputs, new: Sequence[Wanted]) -> Step:
        plan = self._planned(inputs.starting_only({one.key for one in new}), new)
        return Step(starts_of(plan, new, self.own_gpus), plan.goal)

    def _replacement(self, inputs: FitInputs, change: Change) -> Step:
        """In its old place, unless that no longer serves."""
        old = [one for one in inputs.leases.all_holders if one.job == change.old.job]
        then = inputs.after(old).starting_only({change.wanted.key})
        if old and not change.moves:
            with suppress(GpuyardError):
                return self._tried(UpPlan(inputs.running, None, []), change, then, in_place=True)
        return self._tried(self._planned(then, [change.wanted]), change, then, in_place=False)

    def _planned(self, inputs: FitInputs, wanted: Sequence[Wanted]) -> UpPlan:
        """On the GPUs that were shown for their workloads. Elsewhere, no partition may change."""
        names = {one.workload.name for one in wanted}
        shown = {one.gpu for one in self.shown.assignments if one.workload.name in names}
        try:
            within = inputs.on_only(shown) if shown else inputs
            return plan_up(within, self.options._replace(keep_whole=0), self.own_gpus)
        except GpuyardError:
            plan = plan_up(inputs, self.options, self.own_gpus)
        if plan.goal:
            raise GpuyardError(f"the GPUs planned for {named(wanted[0].key)} have no room yet.")
        return plan

    def _tried(self, plan: UpPlan, change: Change, then: FitInputs, in_place: bool) -> Step:
        (start,) = starts_of(plan, [change.wanted], self.own_gpus)
        job = replace(start.job, inherits_room=in_place, wait_s=_ROOM_S)
        if not plan.goal:
            self.rehearse(job, then)
        return Step([start._replace(job=job, in_turn=False)], plan.goal, change)


def _require_own_ports(wanted: Sequence[Wanted], ports: Mapping[int, Key]) -> None:
    for one in wanted:
        if (owner := ports.get(one.definition.port or 0, one.key)) != one.key:
            raise GpuyardError(f"{named(one.key)} needs the port of {named(owner)}.")
