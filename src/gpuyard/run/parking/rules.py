"""When a keeper parks its job and wakes it. Times are monotonic, and nothing here reads a clock.

    running → parking → parked → waiting → waking → running

A parking that fails goes on to `waking`, and a waking that finds too little memory to `parking`.
"""

import math
from collections.abc import Collection
from enum import Enum
from typing import Literal, NamedTuple

from gpuyard.model.units import format_duration, format_size
from gpuyard.run.parking.protocol import OUT_OF_MEMORY, WORKS, Ask, Verb

WAITS = "the job waits to wake"
IDLE_FOR_ROOM_S = 3.0  # before a job that may stay for days gets the room
LEAST_TURN_S = 10.0
_MOVES_IN_A_TURN = 20  # so that moving out and in takes at most a tenth of the time
_STARTING_S = 10.0  # in which a job that has not used CUDA yet is not parked early
_ANSWER_S = 120.0
_KEEP_PINNED_S = 120.0
_PIN_EVERY_S = 1.0
_GIVING_WAY_S = 30.0
_TELL_WAIT_S = 1.0
_TELL_SWAPS_S = 60.0
_FIRST_PAUSE_S, _LONGEST_PAUSE_S, _LONGEST_BACKGROUND_PAUSE_S = 0.05, 1.0, 5.0
_FIRST_RETRY_S, _LONGEST_RETRY_S = 10.0, 300.0


class ParkRules(NamedTuple):
    """A job that `yields` may be parked before its time, for another.

    One in the `background` has its room on the host ready at all times, so that this is quick.
    """

    after_s: float
    yields: bool
    background: bool = False


class Seen(NamedTuple):
    """The job now. It is `moving` while an order is unanswered, and then `results` has what failed.

    An `obstacle` keeps it from being parked, and a `failure` has kept the last try from beginning
    or from counting. While it waits, `no_room` says why. Once it has its room, it
    `awaits_others`: background jobs that leave, or lenders that send their pages. A background job
    `must_go` for a reason, and may have `unpinned` memory.
    """

    busy: bool = False
    waits: bool = False
    uses_cuda: bool = False
    moving: bool = False
    results: Collection[int] = ()
    obstacle: str | None = None
    failure: str | None = None
    asks: Collection[Ask] = ()
    has_room: bool = True
    no_room: str | None = None
    stirred: bool = False
    ending: bool = False
    host_bytes: int = 0
    awaits_others: bool = False
    must_go: str | None = None
    unpinned: bool = False


class Parking(NamedTuple):
    """`since` is when the phase began, and `turn_from` when the job last got its room.

    Nothing is tried again before `due`. `move_s` is what its last waking took. It `is_eager` if it
    wanted its room back as soon as it last gave it up, as a job does that only pauses in its work.

    While it is parking, `why` is the reason to tell, if any. While it is waking, `why` is set if it
    never gave its room back. `told` is the last trouble that it was told of.
    """

    since: float
    turn_from: float
    phase: Literal["running", "parking", "parked", "waiting", "waking"] = "running"
    due: float = 0
    pause_s: float = 0
    retry_s: float = _FIRST_RETRY_S
    idle_from: float | None = None
    move_s: float = 0
    is_eager: bool = False
    has_started: bool = False
    is_pinned: bool = False
    has_stirred: bool = False
    why: str | None = None
    told: str | None = None
    told_swap: float = -math.inf
    pin_due: float = 0
    has_room_from: float | None = None


class Step(Enum):
    """What a keeper does beside giving orders, and telling the job."""

    GIVE_BACK = "give the lease back"
    RECLAIM = "try to take it again, and ask others for room"
    WITHDRAW = "leave the queue"
    REFUSE = "hang up on those who have asked for room"
    STAY = "hang up on those who have asked whether it gives way"
    STIR = "hang up on those who wait, so that they look again"


Action = Verb | Step | str
Decision = tuple[Parking, list[Action]]


def decide(state: Parking, seen: Seen, rules: ParkRules, now: float) -> Decision:
    """The next state, and what to do now. Call it again until there is nothing to do."""
    idle_from = None if seen.busy else now if state.idle_from is None else state.idle_from
    started = state.has_started or seen.uses_cuda or now >= state.turn_from + _STARTING_S
    state = state._replace(idle_from=idle_from, has_started=started)
    step = {"running": _running, "parking": _parking, "waking": _waking}.get(state.phase, _parked)
    return step(state, seen, rules, now)


def wake_at(state: Parking, rules: ParkRules, now: float) -> float:
    """When to decide again, if nothing happens."""
    times = [state.due, state.pin_due, state.since + _ANSWER_S]
    if state.has_room_from is not None:
        times.append(state.has_room_from + _GIVING_WAY_S)
    if state.phase == "waiting":
        times.append(state.since + _TELL_WAIT_S)
    if state.phase == "running":
        times += [state.turn_from + s for s in (_STARTING_S, _turn_s(state), _KEEP_PINNED_S)]
        if state.idle_from is not None:
            waits_s = (rules.after_s, IDLE_FOR_ROOM_S, _idle_for_turn_s(state, rules))
            times += [state.idle_from + wait_s for wait_s in waits_s]
    return min((time for time in times if time > now), default=math.inf)


def can_yield(state: Parking, seen: Seen, rules: ParkRules, now: float) -> bool:
    """Whether it is worth another job's while to ask."""
    able = not (must_stay(state, seen, now) or seen.ending) and seen.has_room
    return able and rules.yields and state.has_started


def must_stay(state: Parking, seen: Seen, now: float) -> bool:
    """Whether it cannot be parked now."""
    return bool(seen.obstacle) or (state.told not in (None, "waits") and now < state.due)


def _giving_way(state: Parking, seen: Seen, now: float) -> Decision | None:
    """What comes before all else for a background job that has its room, if anything does."""
    if seen.must_go and not must_stay(state, seen, now):
        if seen.moving or now < state.due:
            return state, []
        return _park(state, now, Verb.PARK, f"to give way: {seen.must_go}")
    if seen.obstacle and (stays := _stays(state, seen.obstacle))[1]:
        return stays
    if seen.unpinned and now >= state.pin_due and not (seen.moving or seen.waits or seen.obstacle):
        return state._replace(pin_due=now + _PIN_EVERY_S), [Verb.PIN]
    return None


def _running(state: Parking, seen: Seen, rules: ParkRules, now: float) -> Decision:
    if rules.background and (decision := _giving_way(state, seen, now)):
        return decision
    if b"way" in seen.asks:
        return state, [Step.STAY]
    if seen.waits and not seen.moving:  # a new process
        return _enter(state, "waking", now, why="new"), [Verb.WAKE]
    idle_s = -1 if state.idle_from is None else now - state.idle_from
    yields = can_yield(state, seen, rules, now)
    if seen.asks and (not yields or (b"room" in seen.asks and seen.busy)):
        return state, [Step.REFUSE]
    if seen.ending or now < state.due or seen.moving:
        return state, []
    why = f"after {format_duration(max(0, idle_s))} without GPU work"
    if idle_s >= rules.after_s:
        if seen.obstacle:
            return _stays(state, seen.obstacle)
        return _park(state, now, Verb.PARK_IF_IDLE, why)
    why = f"for another job, {why}"
    if b"room" in seen.asks and idle_s >= IDLE_FOR_ROOM_S:
        return _park(state, now, Verb.PARK_IF_IDLE, why)
    if b"turn" in seen.asks and idle_s >= _idle_for_turn_s(state, rules):
        return _swap(state, now, Verb.PARK_IF_IDLE, why)
    if b"turn" in seen.asks and now >= state.turn_from + _turn_s(state):
        swap = _swap if rules.background else _park
        return swap(state, now, Verb.PARK, "since it is another job's turn")
    if state.has_stirred != (may_be_asked := yields and idle_s >= IDLE_FOR_ROOM_S):
        return state._replace(has_stirred=may_be_asked), [Step.STIR] * may_be_asked
    if state.is_pinned and not rules.background and now >= state.turn_from + _KEEP_PINNED_S:
        return state._replace(is_pinned=False), [Verb.UNPIN]
    return state, []


def _parking(state: Parking, seen: Seen, _: ParkRules, now: float) -> Decision:
    if seen.moving and now < state.since + _ANSWER_S:
        return state, []
    failure = "one of its processes does not answer" if seen.moving else _failure(seen)
    if not (failure or seen.results):
        lines = [_parked_line(state.why, seen)] if state.why else []
        parked = _enter(state, "parked", now, told=None if state.why else state.told)
        return parked._replace(retry_s=_FIRST_RETRY_S), [Step.GIVE_BACK, *lines]
    waking = _enter(state, "waking", now, due=now + _FIRST_PAUSE_S, why="undo")
    if not failure:
        return waking, [Verb.WAKE]
    longer_s = min(_LONGEST_RETRY_S, 2 * state.retry_s)  # a try can cost a move out and back
    waking, told = _stays(waking._replace(due=now + state.retry_s, retry_s=longer_s), failure)
    return waking, [*told, Verb.WAKE]


def _parked(state: Parking, seen: Seen, rules: ParkRules, now: float) -> Decision:
    if state.phase == "waiting" and seen.has_room:
        if state.has_room_from is None:
            state = state._replace(has_room_from=now)
        if seen.awaits_others and now < (state.has_room_from or 0) + _GIVING_WAY_S:
            return state, []
        waking = _enter(state, "waking", now, due=0, why=None, has_room_from=None)
        return waking, [Step.WITHDRAW, Verb.WAKE]
    if not seen.waits:
        if state.phase == "parked":
            return state, []
        return _enter(state, "parked", now, told=None, due=0, pause_s=0), [Step.WITHDRAW]
    if state.phase == "parked":
        if now < state.due and not seen.ending:
            return state, []
        waiting = _enter(state, "waiting", now, is_eager=now - state.since < _FIRST_PAUSE_S)
        return _paused(waiting, now), [Step.RECLAIM]
    if seen.ending and now >= state.due:  # it may want to save its work, and cannot wait
        return _paused(state, now), [Verb.LET_THROUGH]
    if now >= state.since + _TELL_WAIT_S and state.told is None and seen.no_room:
        return state._replace(told="waits"), [_waits_line(seen.no_room)]
    if seen.stirred:
        return _paused(state._replace(pause_s=0), now), [Step.RECLAIM]
    if now >= state.due:
        return _paused(state, now, rules.background), [Step.RECLAIM]
    return state, []


def _waking(state: Parking, seen: Seen, _: ParkRules, now: float) -> Decision:
    if seen.moving and now < state.since + _ANSWER_S:
        return state, []
    if OUT_OF_MEMORY in seen.results and seen.ending:
        return _enter(state, "running", now), [Verb.LET_THROUGH]
    if OUT_OF_MEMORY in seen.results:
        if state.why and now < state.due:
            return state, []
        # Others may fit where it does not, so it gives the room back until its next try.
        tells = state.told is None and state.pause_s >= _LONGEST_PAUSE_S
        line = _waits_line("other processes have taken its GPU's memory")
        state = _paused(_enter(state, "parking", now, why=None), now)
        return state._replace(told="waits" if tells else state.told), [*[line] * tells, Verb.PARK]
    running = _enter(state, "running", now, pause_s=0, has_stirred=False)
    if state.why:
        return running, []
    running = running._replace(turn_from=now, move_s=now - state.since, told=None)
    return running, ["the job is awake again."] if state.told else []


def _enter(state: Parking, phase: str, now: float, **more: object) -> Parking:
    return state._replace(phase=phase, since=now, **more)  # type: ignore[arg-type]


def _park(state: Parking, now: float, verb: Verb, why: str | None) -> Decision:
    return _enter(state, "parking", now, is_pinned=True, why=why), [verb]


def _swap(state: Parking, now: float, verb: Verb, why: str) -> Decision:
    if now < state.told_swap + _TELL_SWAPS_S:
        return _park(state._replace(told=None), now, verb, None)
    return _park(state._replace(told_swap=now), now, verb, why)


def _paused(state: Parking, now: float, background: bool = False) -> Parking:
    longest_s = _LONGEST_BACKGROUND_PAUSE_S if background else _LONGEST_PAUSE_S
    pause_s = min(longest_s, max(_FIRST_PAUSE_S, 2 * state.pause_s))
    return state._replace(pause_s=pause_s, due=now + pause_s)


def _turn_s(state: Parking) -> float:
    return max(LEAST_TURN_S, _MOVES_IN_A_TURN * state.move_s)


def _idle_for_turn_s(state: Parking, rules: ParkRules) -> float:
    """The idleness that ends a turn early. An eager job may pause for what a swap would cost."""
    if rules.background:
        return max(IDLE_FOR_ROOM_S, 2 * state.move_s)
    return 2 * state.move_s if state.is_eager else 0


def _failure(seen: Seen) -> str | None:
    """None also for a job that only turned out to be at work."""
    errors = sorted(set(seen.results) - {WORKS})
    if seen.failure or not errors:
        return seen.failure
    if OUT_OF_MEMORY in errors:
        return "the driver cannot get the host memory for it"
    return seen.obstacle or f"the driver answered with error {errors[0]}"


def _stays(state: Parking, why: str) -> Decision:
    """Told once, until the job has been parked."""
    topic = why.partition(":")[0]
    lines: list[Action] = [f"warning: the job stays on the GPU, since {why}."]
    return state._replace(told=topic), lines if topic != state.told else []


def _waits_line(why: str) -> str:
    return f"{WAITS}: {why}.\nIt goes on by itself; see `gpuyard queue`. Ctrl-C works as usual."


def _parked_line(why: str, seen: Seen) -> str:
    moved = f"the job is parked, {why}."
    if seen.host_bytes:
        moved += f" Its {format_size(seen.host_bytes)} return when it next uses the GPU."
    return moved
