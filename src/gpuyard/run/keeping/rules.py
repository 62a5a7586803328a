"""What a keeper does about what it sees. Times are monotonic, and nothing here reads a clock.

A job is `running`; then `ending`, from SIGTERM until its grace is over; then `killing`.
"""

import math
import signal
from typing import Literal, NamedTuple

from gpuyard.host.mps import PIPES
from gpuyard.model.caps import Caps
from gpuyard.model.units import format_duration, format_size
from gpuyard.run.fairness.policy import Limits

OUT_OF_TIME = 124  # as timeout(1) exits
GIVEN_UP = 69  # which systemd shows as UNAVAILABLE
Reason = Literal["time", "idle", "uncapped", "unfit", "failing", "cancelled", "stopped"]
IMPOSED_CODES: dict[Reason | None, int] = {"time": OUT_OF_TIME, "idle": OUT_OF_TIME}
IMPOSED_CODES |= {"uncapped": 1, "unfit": 1, "failing": GIVEN_UP}

_LOOK_EVERY_S = 10.0  # the driver keeps its samples of processes for a little longer
_LOOK_SOON_S = 2.0
_LEAST_LOOK_S = 0.5
_LOOKS_IN_A_LIMIT = 20
_KILL_EVERY_S = 1.0
_MOST_NOTICE_S = 300
_OVER_BY = 1.02


class Rules(NamedTuple):
    """What binds one job. `caps` are those of a soft slice, on the device `label`."""

    limits: Limits
    deadline: float = math.inf
    caps: Caps | None = None
    label: str = ""


class Look(NamedTuple):
    """The job on its devices. The `foreign` processes there may be its own, and lack the library.

    `unseen_work` is the driver's word against the library's. It is `excused` from the idle limit
    while it is parked, or is about to be.
    """

    working: bool | None = None
    processes: int = 0
    memory_bytes: int | None = None
    uncapped: frozenset[int] = frozenset()
    mps_is_dead: bool = False
    foreign: frozenset[int] = frozenset()
    unseen_work: bool = False
    excused: bool = False


class Observation(NamedTuple):
    """What is new: a `look` if one was due, a user's cancel, or the starter's word to `stop`.

    `unfit` says why a background job that has only just begun could never give way. A service may
    have been `given_up`.
    """

    look: Look | None = None
    cancelled_by: str | None = None
    stop: bool = False
    unfit: str | None = None
    given_up: bool = False


class State(NamedTuple):
    """`due` is the time of the next look while it runs, and after that of the next SIGKILL."""

    due: float
    phase: Literal["running", "ending", "killing"] = "running"
    reason: Reason | None = None
    last: Look = Look()
    idle_from: float | None = None
    idle_warned: float | None = None
    warned_of: frozenset[str] = frozenset()


class Publish(NamedTuple):
    """Say in the lease whether the job works."""

    working: bool | None


Action = str | Publish | signal.Signals  # a line to tell the job, or a signal to send it
Decision = tuple[State, list[Action]]


def first_state(rules: Rules, now: float, ending_for: Reason | None = None) -> State:
    """Of a job that has just started, or has been taken over."""
    if ending_for:
        return State(now + rules.limits.grace_s, "ending", ending_for)
    return State(due=now + min(_LOOK_SOON_S, _look_every_s(rules.limits)))


def wake_at(state: State, rules: Rules) -> float:
    """When to decide again, if nothing happens."""
    if state.phase != "running":
        return state.due
    notice_s = 0 if "time" in state.warned_of else _notice_s(rules.limits.time_s or 0)
    return min(state.due, rules.deadline - notice_s)


def decide(state: State, seen: Observation, rules: Rules, now: float) -> Decision:
    """The next state, and what to do now."""
    if state.phase != "running":
        if seen.cancelled_by and state.reason == "stopped":  # or `try` would go on to its next run
            state = state._replace(reason="cancelled")
        if now < state.due:
            return state, []
        return state._replace(phase="killing", due=now + _KILL_EVERY_S), [signal.SIGKILL]
    limit_s = rules.limits.time_s or 0
    limit = f"time limit of {format_duration(limit_s)}"
    if now >= rules.deadline:
        return _end(state, rules, now, "time", f"ending the job: its {limit} is up.")
    if seen.cancelled_by:
        why = f"ending the job: {seen.cancelled_by} has cancelled it."
        return _end(state, rules, now, "cancelled", why)
    if seen.stop:
        return _end(state, rules, now, "stopped")
    if seen.given_up:
        return _end(state, rules, now, "failing")
    if seen.unfit:
        why = f"ending the job: it could not give way, since {seen.unfit}. Drop --background."
        return _end(state, rules, now, "unfit", why)
    # Twice, since a process that is just ending has left the daemon before the driver's list.
    if seen.look and (uncapped := seen.look.uncapped & state.last.uncapped):
        why = (
            f"ending the job: its pid {min(uncapped)} uses the GPU outside MPS, and so "
            f"uncapped. The daemon has died, or the process was started without {PIPES}."
        )
        return _end(state, rules, now, "uncapped", why)
    warnings = _soft_warnings(state.last, seen.look, rules) if seen.look else {}
    if now >= rules.deadline - _notice_s(limit_s):
        warnings["time"] = f"the job's {limit} ends in {format_duration(rules.deadline - now)}."
    new = [f"warning: {text}" for topic, text in warnings.items() if topic not in state.warned_of]
    state = state._replace(warned_of=state.warned_of.union(warnings))
    state, actions = _after_look(state, seen.look, rules, now) if seen.look else (state, [])
    return state, [*new, *actions]


def _soft_warnings(last: Look, look: Look, rules: Rules) -> dict[str, str]:
    warnings, processes = {}, f"the job's {look.processes} processes"
    # Twice, since the daemon can drop our command while another program gives it one.
    if look.mps_is_dead and last.mps_is_dead:
        warnings["server"] = (
            f"MPS has died on device {rules.label}, and the job's CUDA contexts with it. "
            "Start the job again."
        )
    if rules.caps and look.processes > 1:
        if look.memory_bytes and look.memory_bytes > _OVER_BY * rules.caps.memory_bytes:
            warnings["memory"] = (
                f"{processes} hold {format_size(look.memory_bytes)}, over its cap of "
                f"{format_size(rules.caps.memory_bytes)}: not all of that could be counted."
            )
        if sms := rules.caps.sms:
            warnings["sms"] = f"each of {processes} can use {sms} SMs, and together pass its cap."
    return warnings


def _after_look(state: State, look: Look, rules: Rules, now: float) -> Decision:
    limits, actions = rules.limits, list[Action]()
    in_doubt = look.uncapped or (look.mps_is_dead and "server" not in state.warned_of)
    pause_s = min(_look_every_s(limits), _LOOK_SOON_S if in_doubt else math.inf)
    if look.working != state.last.working:
        state = state._replace(idle_from=now if look.working is False else None, idle_warned=None)
        actions.append(Publish(look.working))
    state = state._replace(last=look, due=now + pause_s)
    if not limits.idle_s or state.idle_from is None or look.excused:
        return state, actions
    idle = f"the job has not used its GPU for {format_duration(now - state.idle_from)}"
    notice_s = _notice_s(limits.idle_s) if limits.ends_idle else 0
    if state.idle_warned is None and now - state.idle_from >= limits.idle_s - notice_s:
        advice = "End it if it is done: others may wait."
        if limits.ends_idle:
            advice = f"Unless it does within {format_duration(notice_s)}, it is ended."
        return state._replace(idle_warned=now), [*actions, f"warning: {idle}. {advice}"]
    if limits.ends_idle and state.idle_warned is not None and now - state.idle_warned >= notice_s:
        why = f"{idle}, which is over the policy's idle limit: ending it."
        return _end(state, rules, now, "idle", why)
    return state, actions


def _end(state: State, rules: Rules, now: float, reason: Reason, *why: str) -> Decision:
    ending = state._replace(phase="ending", reason=reason, due=now + rules.limits.grace_s)
    return ending, [*why, signal.SIGTERM, signal.SIGCONT]  # a stopped process cannot save its work


def _look_every_s(limits: Limits) -> float:
    return min(_LOOK_EVERY_S, max(_LEAST_LOOK_S, (limits.idle_s or math.inf) / _LOOKS_IN_A_LIMIT))


def _notice_s(limit_s: float) -> float:
    return min(_MOST_NOTICE_S, limit_s / 4)
