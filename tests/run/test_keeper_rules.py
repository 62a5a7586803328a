"""The keeper's rules, on a clock of their own."""

from signal import SIGCONT, SIGKILL, SIGTERM

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuyard.model.caps import Caps
from gpuyard.model.units import GIB
from gpuyard.run.fairness.policy import Limits
from gpuyard.run.keeping.rules import (
    Look,
    Observation,
    Publish,
    Rules,
    decide,
    first_state,
    wake_at,
)

WORKS, IDLE, UNKNOWN = Look(True), Look(False), Look(None)
SOFT = Rules(Limits(), caps=Caps(8 * GIB, 32), label="0")


def history(rules, look_at, until_s):
    """What a keeper does with a job that never ends by itself, and how often it wakes."""
    state, acts, wakes = first_state(rules, 0), [], 0
    while (now := wake_at(state, rules)) <= until_s:
        due = state.phase == "running" and now >= state.due
        state, actions = decide(state, Observation(look_at(now) if due else None), rules, now)
        acts += [(now, action) for action in actions if not isinstance(action, Publish)]
        wakes += 1
        assert wake_at(state, rules) > now
    return state, acts, wakes


def test_a_time_limit_warns_then_terminates_then_kills_until_nothing_is_left():
    state, acts, _ = history(Rules(Limits(time_s=7200), 7200), lambda _: WORKS, 7211)
    assert acts == [
        (6900, "warning: the job's time limit of 2 h ends in 5 min."),
        (7200, "ending the job: its time limit of 2 h is up."),
        (7200, SIGTERM),
        (7200, SIGCONT),
        (7210, SIGKILL),
        (7211, SIGKILL),
    ]
    assert (state.phase, state.reason) == ("killing", "time")


@pytest.mark.parametrize(
    ("ends", "look_at", "warned_at", "ended_at"),
    [
        (True, lambda _: IDLE, [1502], [1802]),
        (False, lambda _: IDLE, [1802], []),
        (True, lambda _: UNKNOWN, [], []),
        (True, lambda _: WORKS, [], []),
        (True, lambda now: UNKNOWN if now == 1002 else IDLE, [2512], [2812]),
        (True, lambda now: WORKS if now == 1702 else IDLE, [1502, 3212], [3512]),
        (False, lambda now: WORKS if now == 2002 else IDLE, [1802, 3812], []),
    ],
)
def test_only_an_unbroken_idle_spell_counts(ends, look_at, warned_at, ended_at):
    _, acts, _ = history(Rules(Limits(idle_s=1800, ends_idle=ends)), look_at, 4000)
    assert [now for now, act in acts if str(act).startswith("warning")] == warned_at
    assert [now for now, act in acts if act == SIGTERM] == ended_at


def test_a_keeper_that_was_held_up_still_gives_the_whole_notice():
    rules = Rules(Limits(idle_s=1800, ends_idle=True))
    state, _ = decide(first_state(rules, 0), Observation(IDLE), rules, 2)
    for now, phase in ((9000, "running"), (9299, "running"), (9300, "ending")):
        state, _ = decide(state, Observation(IDLE), rules, now)
        assert state.phase == phase


@pytest.mark.parametrize("rules", [Rules(Limits()), SOFT])
def test_a_job_with_no_limit_wakes_its_keeper_every_ten_seconds(rules):
    assert history(rules, lambda _: IDLE, 3600)[1:] == ([], 360)


@pytest.mark.parametrize(
    ("looks", "said"),
    [
        ([Look(uncapped={7}), WORKS, Look(uncapped={7})], []),
        ([Look(uncapped={7}), Look(uncapped={8})], []),
        ([Look(uncapped={7}), Look(uncapped={7, 8})], ["its pid 7 uses the GPU outside MPS"]),
        ([Look(mps_is_dead=True), WORKS, Look(mps_is_dead=True)], []),
        ([Look(mps_is_dead=True)] * 4, ["MPS has died on device 0"]),
        ([Look(processes=1, memory_bytes=9 * GIB)], []),
        ([Look(processes=2, memory_bytes=8 * GIB)] * 2, ["can use 32 SMs"]),
        ([Look(processes=2, memory_bytes=9 * GIB)] * 2, ["hold 9.0 GiB", "can use 32 SMs"]),
    ],
)
def test_a_soft_slice_is_judged_on_two_looks_and_told_once(looks, said):
    looks = iter(looks)
    _, acts, _ = history(SOFT, lambda _: next(looks, WORKS), 100)
    lines = [act for _, act in acts if isinstance(act, str)]
    assert all(part in line for part, line in zip(said, lines, strict=True))


def test_a_doubt_is_settled_in_two_seconds():
    _, acts, _ = history(SOFT, lambda now: Look(uncapped=frozenset([7] * (now > 20))), 30)
    assert (24, SIGTERM) in acts


@pytest.mark.parametrize(
    ("seen", "reason", "lines"),
    [
        (Observation(cancelled_by="root"), "cancelled", ["ending the job: root has cancelled it."]),
        (Observation(stop=True), "stopped", []),
    ],
)
def test_a_word_ends_it_once(seen, reason, lines):
    state, actions = decide(first_state(SOFT, 0), seen, SOFT, 1)
    assert (state.reason, actions) == (reason, [*lines, SIGTERM, SIGCONT])
    assert decide(state, seen, SOFT, 5) == (state, [])


def test_a_cancel_counts_while_try_is_ending_one_of_its_runs():
    stopped, _ = decide(first_state(SOFT, 0), Observation(stop=True), SOFT, 1)
    state, actions = decide(stopped, Observation(cancelled_by="ana"), SOFT, 2)
    assert (state.reason, state.due, actions) == ("cancelled", stopped.due, [])


SEEN = st.builds(
    Observation, st.sampled_from([None, WORKS, IDLE, UNKNOWN]), stop=st.sampled_from([0] * 9 + [1])
)


@given(st.lists(st.tuples(st.integers(0, 40), SEEN), max_size=40))
def test_no_job_is_killed_before_its_sigterm_and_its_whole_grace(steps):
    rules = Rules(Limits(time_s=300, idle_s=60, ends_idle=True, grace_s=25), 300)
    state, now, terminated = first_state(rules, 0), 0, []
    for passed_s, seen in steps:
        now += passed_s
        state, actions = decide(state, seen, rules, now)
        terminated += [now] * actions.count(SIGTERM)
        assert SIGKILL not in actions or now >= terminated[0] + 25
    assert len(terminated) <= 1
    assert terminated or now < 300
