"""When a keeper starts its service again. Times are monotonic, and nothing here reads a clock.

    starting → ready → clearing → pausing → starting

What is left of a run is ended while `clearing`. From any phase it may be `over`.
"""

import math
import signal
from enum import Enum
from typing import Literal, NamedTuple

from gpuyard.model.service import Endpoint, Restart
from gpuyard.model.units import format_duration

_SETTLED_S = 1.0  # after which one with no port is ready
_STEADY_S = 60.0  # of being ready, after which its earlier failures are forgotten
_FIRST_PAUSE_S = 0.5
_MOST_FAILURES, _MOST_IF_NEVER_READY = 7, 5
_LEFTOVERS_GRACE_S, _KILL_EVERY_S = 2.0, 1.0


class Run(NamedTuple):
    """The service now: its first process's exit `code`, and whether any of it `lives`."""

    code: int | None = None
    lives: bool = True
    answers: bool = False


class Tries(NamedTuple):
    """`since` is when the phase began, and `failures` are those in a row."""

    since: float
    phase: Literal["starting", "ready", "clearing", "pausing", "over"] = "starting"
    due: float = math.inf
    failures: int = 0
    restarts: int = 0
    was_ready: bool = False
    gave_up: bool = False


class Step(Enum):
    """What a keeper does beside signalling the job, and telling it."""

    START = "start its command"


Action = Step | signal.Signals | str
Decision = tuple[Tries, list[Action]]


def started(state: Tries, endpoint: Endpoint | None, now: float) -> Tries:
    """Its command has just been started."""
    return state._replace(
        phase="starting", since=now, due=math.inf if endpoint else now + _SETTLED_S
    )


def decide(
    state: Tries, run: Run, restart: Restart, endpoint: Endpoint | None, now: float
) -> Decision:
    """The next state, and what to do now."""
    if state.phase == "over":
        return state, []
    if state.phase == "pausing":
        if now < state.due:
            return state, []
        return started(state._replace(restarts=state.restarts + 1), endpoint, now), [Step.START]
    if state.phase == "clearing":
        if not run.lives:
            return _pausing(state), []
        if now < state.due:
            return state, []
        return state._replace(due=now + _KILL_EVERY_S), [signal.SIGKILL]
    if run.code is not None and (restart == "always" or (run.code and restart == "on-failure")):
        return _failed(state, run, now)
    if not run.lives:
        return state._replace(phase="over", due=math.inf), []
    if state.phase == "starting" and (run.answers or now >= state.due):
        ready = state._replace(phase="ready", since=now, due=math.inf, was_ready=True)
        return ready, [f"ready, at {endpoint}."] if endpoint else []
    return state, []


def _failed(state: Tries, run: Run, now: float) -> Decision:
    was_steady = state.phase == "ready" and (not run.code or now - state.since >= _STEADY_S)
    state = state._replace(since=now, failures=1 if was_steady else state.failures + 1)
    if state.failures >= (_MOST_FAILURES if state.was_ready else _MOST_IF_NEVER_READY):
        line = f"exited with {run.code}. Given up, after {state.failures} failures in a row."
        return state._replace(phase="over", due=math.inf, gave_up=True), [line]
    line = f"exited with {run.code}. Restarting in {format_duration(_pause_s(state))}."
    if not run.lives:
        return _pausing(state), [line]
    clearing = state._replace(phase="clearing", due=now + _LEFTOVERS_GRACE_S)
    return clearing, [line, signal.SIGTERM, signal.SIGCONT]


def _pausing(state: Tries) -> Tries:
    return state._replace(phase="pausing", due=state.since + _pause_s(state))


def _pause_s(state: Tries) -> float:
    return _FIRST_PAUSE_S * 2.0 ** (state.failures - 1)
