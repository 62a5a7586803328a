"""How many run at once, with what room, and which start again."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuyard.batch.count import Findings, Footprint, Supply, choose_count
from gpuyard.batch.gauge import RateGauge, Sample, SoloGauge, least_cap
from gpuyard.batch.lines import Line
from gpuyard.batch.progress import time_left_s
from gpuyard.batch.repeats import MOST_STARTS, Attempt, Ending, cause_of, repeat_of
from gpuyard.batch.room import Claim, Neighbour, room_for
from gpuyard.model.reading import Reading
from gpuyard.model.units import GIB
from gpuyard.run.tally import Counts

SUPPLY = Supply(80 * GIB, cores=32, host_bytes=256 * GIB, take_turns=False)
SMALL = Footprint(1, GIB, 2 * GIB, busy=0.98, sm_active=0.5, load=0.15, launches_s=100)


def count(run=SMALL, rates=None, supply=SUPPLY, needs=(), jobs=None, mem=None):
    found = Findings().with_alone(run)
    for number, rate in (rates or {}).items():
        found = found.with_rate(number, rate)
    for need in needs:
        found = found.with_need(need * GIB)
    return choose_count(found, supply, jobs, mem).jobs


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, 8),
        ({"sm_active": 0.94, "load": 0.9}, 1),
        ({"sm_active": 0.7, "load": 0.3}, 4),
        ({"sm_active": None, "load": None}, 2),
        ({"sm_active": None, "load": None, "busy": 0.2}, 8),
        ({"memory_bytes": 20 * GIB}, 3),
        ({"memory_bytes": 60 * GIB, "reserves": True}, 8),
        ({"cores": 8}, 4),
        ({"host_bytes": 100 * GIB}, 2),
    ],
)
def test_the_first_guess(changes, expected):
    assert count(SMALL._replace(**changes)) == expected


@pytest.mark.parametrize(("busy", "expected"), [(0.98, 1), (0.6, 2), (0.2, 8)])
def test_turns_help_only_a_run_that_leaves_the_gpu_idle(busy, expected):
    assert count(SMALL._replace(busy=busy), supply=SUPPLY._replace(take_turns=True)) == expected


@pytest.mark.parametrize(
    ("rates", "expected"),
    [
        ({8: 270}, 8),
        ({8: 700}, 16),
        ({8: 700, 16: 710}, 8),
        ({8: 100}, 2),
        ({8: 100, 2: 103}, 1),
        ({2: 150}, 4),
        ({2: 150, 4: 152}, 2),
    ],
)
def test_runs_are_added_while_the_work_grows(rates, expected):
    assert count(rates=rates) == expected


def test_one_large_run_does_not_slow_the_rest_but_two_do():
    assert (count(needs=(2, 60, 2)), count(needs=(2, 30, 30))) == (8, 2)


def test_the_users_word_overrides_the_measurement():
    fills = SMALL._replace(sm_active=0.94, load=0.9)
    assert (count(fills, jobs=5), count(mem=30 * GIB), count(jobs=5, mem=30 * GIB)) == (5, 2, 2)


def test_lines_that_use_no_gpu_say_nothing_of_another_program():
    mkdir = Footprint(1, 0, kind=Line(1, "mkdir out1").kind)
    found = Findings().with_alone(mkdir).with_alone(mkdir)
    kinds = (Line(1, command).kind for command in ("mkdir out2", "python train.py"))
    assert [choose_count(found.before(k), SUPPLY, None, None).jobs for k in kinds] == [8, 1]


@given(
    st.lists(
        st.tuples(st.integers(1, 30), st.none() | st.integers(0, 30), st.booleans()), max_size=8
    ),
    st.tuples(st.integers(0, 300), st.booleans(), st.integers(0, 20)),
    st.integers(1, 16),
)
def test_caps_never_add_up_to_more_than_there_is_or_fall_below_a_peak(others, claim, at_once):
    neighbours = [Neighbour(cap, peak and min(peak, cap), soon) for cap, peak, soon in others]
    if room := room_for(Claim(*claim), at_once, neighbours, 240):
        assert 0 < room.memory_bytes <= 240 - sum(room.caps)
        for one, cap in zip(neighbours, room.caps, strict=True):
            assert (one.cap_bytes if one.least_bytes is None else one.least_bytes) <= cap


@pytest.mark.parametrize(
    ("behind", "soon", "percent"),
    [(20, False, 25), (1, False, 25), (1, True, None), (0, False, None)],
)
def test_shares_overlap_and_the_last_run_has_none(behind, soon, percent):
    neighbours = [Neighbour(10, 2, soon)] * 7
    assert room_for(Claim(3, False, behind), 8, neighbours, 80).sm_percent == percent


@pytest.mark.parametrize(
    ("peak", "largest", "least"),
    [(100, 50, 125), (720, 100, 900), (900, 100, 1125), (800, 750, 816)],
)
def test_only_a_pool_that_cannot_grow_loses_its_headroom(peak, largest, least):
    assert least_cap(Counts(peak_bytes=peak, largest_bytes=largest), shown_bytes=1000) == least


OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2 GiB\n"
FAULT = "RuntimeError: CUDA error: an illegal memory access was encountered\nFor debugging…\n"
SHARED = {"shared": True, "under_mps": True}


@pytest.mark.parametrize(
    ("code", "output", "more", "cause"),
    [
        (1, "", {"refused_bytes": 5}, "memory"),
        (0, "finished\n", {"refused_bytes": 5}, "memory"),
        (1, OOM, {}, "memory"),
        (1, "jax.errors.JaxRuntimeError: RESOURCE_EXHAUSTED: Out of memory while", {}, "memory"),
        (1, OOM + "torch.distributed.elastic.errors.ChildFailedError:\n", {}, "memory"),
        (1, OOM + "caught\nKeyError: 'lr'\n", SHARED, None),
        (0, OOM + "epoch\n" * 20, SHARED, None),
        (0, OOM + "finished\n", SHARED, "memory"),
        (0, "CUDA out of memory at batch 512, so using 256\nfinished\n", SHARED, None),
        (1, "the heap is out of memory", SHARED, None),
        (1, FAULT, SHARED, "fault"),
        (1, FAULT, {"under_mps": True}, None),
        (1, FAULT, {"shared": True}, None),
        (1, "RuntimeError: CUDA error: device-side assert triggered", SHARED, None),
        (134, "", {**SHARED, "near_fault": True}, "fault"),
        (0, "", {**SHARED, "near_fault": True}, None),
        (1, "gpuyard: this process did not reach the MPS daemon", {"under_mps": True}, "fault"),
        (137, "", {**SHARED, "killed_for_memory": True}, "host memory"),
        (137, "", SHARED, None),
        (1, "", {"device_is_sick": True}, "device"),
    ],
)
def test_whose_doing_a_failure_is(code, output, more, cause):
    assert cause_of(Ending(code, output, 10, **more)) == cause


def test_repeats_get_more_room_and_come_to_an_end():
    attempt, rooms = Attempt(Line(1, "a")), [5]
    while attempt := repeat_of(attempt, "memory", Ending(1, "", rooms[-1]), 80, 800):
        rooms.append(attempt.room_bytes)
    assert rooms == [5, 20, 800]
    assert len(rooms) == MOST_STARTS
    assert repeat_of(Attempt(Line(1, "a")), "memory", Ending(1, "", 80), 80, 80) is None


def test_a_run_is_measured_only_once_it_works_and_has_stopped_growing():
    gauge, steady = SoloGauge(0), []
    for tick in range(1, 25):  # it loads for 2 s, rests for 2 s, and then works
        works = tick <= 8 or tick > 16
        launches = 100 * (min(tick, 8) + max(0, tick - 16))
        reading = Reading(gr_active=0.9 * works, sm_active=0.3 * works, dram_active=0.1 * works)
        gauge.add(Sample(tick / 4, reading, min(tick, 8) * GIB, launches, tick / 2, GIB))
        steady.append(gauge.is_steady)
    assert (steady.index(True) + 1) / 4 == 5.5
    run = gauge.footprint(reserves=False)
    assert (run.cores, run.launches_s, run.sm_active) == pytest.approx((2, 400, 0.3))


def test_a_rate_counts_only_while_all_runs_are_at_work():
    gauge = RateGauge()
    counts = [(10, 0), (20, 0), (30, 5), (40, 25), (50, 45)]
    rates = [gauge.add(now, dict(enumerate(pair))) for now, pair in enumerate(counts)]
    assert rates == [None, None, None, None, 30]


@pytest.mark.parametrize(
    ("durations", "ages", "waiting", "left"),
    [([], [5], 3, None), ([10], [4], 0, 6), ([10], [2, 4], 3, 26), ([1], [100], 0, 10)],
)
def test_the_time_left(durations, ages, waiting, left):
    assert time_left_s(durations, ages, waiting) == pytest.approx(left)
