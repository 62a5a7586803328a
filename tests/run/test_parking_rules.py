"""When a job is parked and woken, and whose room is taken. None of this takes any time."""

import pytest

from gpuyard.backend import open_node
from gpuyard.host.memory import spare_memory
from gpuyard.model.caps import Caps
from gpuyard.model.gpu import Device, Gpu
from gpuyard.model.lease import Holder, Leases, Waiter, lease_keys
from gpuyard.model.units import GIB
from gpuyard.run.company import Company
from gpuyard.run.parking.protocol import OUT_OF_MEMORY, WORKS, Verb
from gpuyard.run.parking.room import enough_of, in_order_of_parking
from gpuyard.run.parking.rules import Parking, ParkRules, Seen, Step, decide, wake_at
from gpuyard.run.parking.waking import Need, plan_waking
from gpuyard.run.request import Grant

RULES = ParkRules(after_s=600, yields=True)
IDLE = Parking(since=0, turn_from=0, idle_from=100, has_started=True, has_stirred=True)
DEVICE = Device(Gpu(index=0, memory_bytes=80 * GIB, sm_count=132, processes=()))


def orders(state, now, rules=RULES, **seen):
    actions = decide(state, Seen(**seen), rules, now)[1]
    return [action for action in actions if not isinstance(action, str)]


@pytest.mark.parametrize(
    ("state", "now", "seen", "expected"),
    [
        (IDLE, 699, {}, []),
        (IDLE, 700, {}, [Verb.PARK_IF_IDLE]),
        (IDLE, 700, {"busy": True}, []),
        (IDLE, 700, {"ending": True}, []),
        (IDLE, 700, {"obstacle": "it uses managed memory"}, []),
        (IDLE, 102, {"asks": [b"room"]}, []),
        (IDLE, 103, {"asks": [b"room"]}, [Verb.PARK_IF_IDLE]),
        (IDLE, 103, {"asks": [b"room"], "busy": True}, [Step.REFUSE]),
        (IDLE, 100, {"asks": [b"turn"]}, [Verb.PARK_IF_IDLE]),
        (IDLE._replace(turn_from=99, is_eager=True, move_s=1), 101.9, {"asks": [b"turn"]}, []),
        (IDLE, 9, {"asks": [b"turn"], "busy": True}, []),
        (IDLE, 10, {"asks": [b"turn"], "busy": True}, [Verb.PARK]),
        (IDLE._replace(move_s=2), 39, {"asks": [b"turn"], "busy": True}, []),
        (IDLE._replace(move_s=2), 40, {"asks": [b"turn"], "busy": True}, [Verb.PARK]),
        (Parking(0, 0), 5, {"asks": [b"turn"]}, [Step.REFUSE]),  # it is still starting
        (IDLE._replace(has_stirred=False), 103, {}, [Step.STIR]),
        (IDLE._replace(is_pinned=True), 120, {}, [Verb.UNPIN]),
        (IDLE._replace(phase="parking"), 1, {"moving": True}, []),
        (IDLE._replace(phase="parking"), 1, {}, [Step.GIVE_BACK]),
        (IDLE._replace(phase="parking"), 1, {"results": [WORKS]}, [Verb.WAKE]),
        (IDLE._replace(phase="parking"), 120, {"moving": True}, [Verb.WAKE]),
        (IDLE._replace(phase="parked"), 1, {"has_room": False}, []),
        (IDLE._replace(phase="parked"), 1, {"has_room": False, "waits": True}, [Step.RECLAIM]),
        (IDLE._replace(phase="waiting"), 1, {"has_room": False}, [Step.WITHDRAW]),
        (IDLE._replace(phase="waiting"), 1, {"waits": True}, [Step.WITHDRAW, Verb.WAKE]),
        (IDLE._replace(phase="waking"), 1, {"results": [OUT_OF_MEMORY]}, [Verb.PARK]),
    ],
)
def test_what_a_keeper_does(state, now, seen, expected):
    assert orders(state, now, **seen) == expected


def test_a_job_that_has_not_allowed_it_is_never_parked_early():
    by_policy = ParkRules(after_s=600, yields=False)
    assert orders(IDLE, 500, by_policy, asks=[b"turn"]) == [Step.REFUSE]


def test_an_idle_job_s_keeper_sleeps_until_its_time():
    assert wake_at(IDLE, RULES, 200) == 700


def test_why_a_job_stays_is_told_once():
    seen = Seen(obstacle="it uses managed memory")
    state, told = decide(IDLE, seen, RULES, 700)
    assert told == ["warning: the job stays on the GPU, since it uses managed memory."]
    assert decide(state, seen, RULES, 800)[1] == []


def job(name, gib, **terms):
    usual = {"parks": True, "yields": True, "soft": True, "uid": 1, "pid": 9, "user": name}
    return Holder(job=name, memory_bytes=gib * GIB, **(usual | terms))


def test_the_longest_idle_go_first_and_none_goes_in_vain():
    old, young = job("old", 1, idle_since=1), job("young", 30, idle_since=2)
    working, firm = job("working", 30), job("firm", 10, idle_since=1, yields=False)
    order = in_order_of_parking([working, firm, young, old], also_working=True)
    assert order == [old, young, working]

    def frees(gib):
        return enough_of(order, lambda some: sum(one.memory_bytes for one in some) >= gib * GIB)

    assert [frees(n) for n in (1, 30, 31, 62)] == [[old], [young], [old, young], []]


def plan(gib, *others, queue=(), takes_turns=True):
    leases = Leases({lease_keys(DEVICE)[0]: (job("own", gib, kept_bytes=GIB), *others)}, queue)
    need = Need("own", 1, Grant((DEVICE,), Caps(gib * GIB), soft=True), 0, None, takes_turns)
    return plan_waking(need, leases, (), ticket=5)


def test_a_job_that_wakes_passes_all_but_earlier_wakers():
    waiter = {"uid": 1, "pid": 2, "user": "a", "devices": "1", "ticket": 4}
    assert not plan(40, queue=(Waiter(**waiter), Waiter(**waiter, drain=True))).why_not
    assert "wakes first" in plan(40, queue=(Waiter(**waiter, waking=3),)).why_not


def test_only_a_job_that_takes_turns_displaces_one_that_works():
    working = job("working", 60)
    assert plan(40, working).to_park == [working]
    assert not plan(40, working, takes_turns=False).to_park


def test_a_job_that_only_an_end_can_help_holds_nobody_up():
    stuck = plan(79, job("parked", 1, kept_bytes=GIB))
    assert "parked jobs keep" in stuck.why_not and not stuck.holds_up


def test_the_contexts_of_jobs_that_are_yet_to_be_parked_count_against_a_lockout():
    large, small = job("large", 75, kept_bytes=GIB), [job(f"small{n}", 4) for n in range(4)]
    assert Company(DEVICE, [large, *small[:3]], (), 1).lockout() is None
    assert "too little for large" in Company(DEVICE, [large, *small], (), 1).lockout()


@pytest.mark.parametrize(
    ("cgroup", "files"),
    [
        (
            "0::/a/b",
            {"a/memory.max": 10 * GIB, "a/b/memory.max": "max", "a/memory.current": 8 * GIB},
        ),
        (
            "0::/a",
            {"a/memory.high": 10 * GIB, "a/memory.max": 20 * GIB, "a/memory.current": 8 * GIB},
        ),
        (
            "4:memory:/a\n0::/",
            {"memory/a/memory.limit_in_bytes": 10 * GIB, "memory/a/memory.usage_in_bytes": 8 * GIB},
        ),
    ],
)
def test_a_cgroup_s_limit_binds_and_its_cached_files_count_as_free(cgroup, files):
    stat = {"a/memory.stat": f"inactive_file {GIB}\nactive_file {GIB}"}
    stat["memory/a/memory.stat"] = f"total_inactive_file {2 * GIB}"
    with open_node("h200") as node:
        assert spare_memory(node.host, [7]).where == "the machine"
        texts = {f"/sys/fs/cgroup/{name}": text for name, text in (files | stat).items()}
        for name, text in (texts | {"/proc/7/cgroup": cgroup}).items():
            node.host.path(name).parent.mkdir(parents=True, exist_ok=True)
            node.host.path(name).write_text(f"{text}\n")
        assert spare_memory(node.host, [7]) == (3 * GIB, "the job's cgroup")


def test_swaps_between_idle_jobs_are_told_once_a_minute():
    state, told = IDLE, []
    for now in range(100, 200, 10):
        state, _ = decide(state._replace(phase="running"), Seen(asks=[b"turn"]), RULES, now)
        state, actions = decide(state, Seen(), RULES, now)
        told += [now] * any(isinstance(action, str) for action in actions)
    assert told == [100, 160]


def test_a_job_that_was_at_work_when_asked_stays_asked():
    """Else the other would back off, and keep missing the pauses of a busy server."""
    asked = {"asks": [b"turn"]}
    state, _ = decide(IDLE._replace(phase="parking"), Seen(results=[WORKS], **asked), RULES, 100)
    state, _ = decide(state, Seen(**asked), RULES, 100)
    assert [orders(state, now, **asked) for now in (100, 100.1)] == [[], [Verb.PARK_IF_IDLE]]


def test_a_parking_that_keeps_failing_is_tried_ever_more_seldom():
    state, pauses = IDLE, []
    for _ in range(7):
        state, _ = decide(state._replace(phase="parking"), Seen(failure="no memory"), RULES, 1)
        pauses.append(state.due - 1)
    assert pauses == [10, 20, 40, 80, 160, 300, 300]
