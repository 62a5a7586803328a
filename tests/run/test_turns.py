"""Which background jobs have a device."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from gpuyard.model.gpu import Device, Gpu, Process
from gpuyard.model.lease import Holder, Leases, Waiter
from gpuyard.model.units import GIB
from gpuyard.run.company import Company
from gpuyard.run.lending.choice import admission_refusal, ahead_in_background
from gpuyard.run.lending.turns import plan_turn, reason_to_go
from gpuyard.run.request import Background

GPU = Gpu(index=0, memory_bytes=80 * GIB, sm_count=132, processes=())


def background(name, uid, gib, awake=False):
    room = {} if awake else {"kept_bytes": GIB, "work_waiting": True}
    terms = {"background": True, "parks": True, "yields": awake, "since": ord(name[-1])}
    return Holder(job=name, pid=1, uid=uid, memory_bytes=gib * GIB, pids=(1,), **terms, **room)


def owner(**terms):
    return Holder(job="owner", pid=2, uid=9, **terms)


def company(*holders, used_gib=0):
    used = (Process(pid=2, memory_bytes=used_gib * GIB),) if used_gib else ()
    return Company(Device(replace(GPU, processes=used)), holders, (), 0)


@pytest.mark.parametrize(
    ("other", "used_gib", "goes"),
    [
        (owner(), 0, True),
        (owner(soft=True, memory_bytes=GIB), 0, True),
        (owner(kept_bytes=GIB), 0, False),
        (owner(lends=True, soft=True, memory_bytes=49 * GIB), 0, False),
        (owner(lends=True, soft=True, memory_bytes=50 * GIB), 0, True),
        (owner(lends=True), 47, False),
        (owner(lends=True), 48, True),
        (owner(lends=True, least_bytes=48 * GIB), 1, True),
        (owner(lends=True, host_bytes=48 * GIB), 1, True),
        (owner(lends=True, withholds=True), 1, True),
    ],
)
def test_a_job_of_30_gib_gives_way_unless_it_is_lent_that_much(other, used_gib, goes):
    own = background("a1", 1, 30, awake=True)
    assert bool(reason_to_go(own, company(own, other, used_gib=used_gib))) == goes


def test_when_memory_is_short_only_the_latest_goes():
    jobs = [background(name, 1, 30, awake=True) for name in ("a1", "a2")]
    there = company(*jobs, owner(lends=True), used_gib=30)
    assert [bool(reason_to_go(job, there)) for job in jobs] == [False, True]


def turns_by_user(jobs, turns):
    """In each turn, all who can wake do, and then those that have been asked to are parked."""
    jobs, served = {job.job: job for job in jobs}, Counter()
    for turn in range(1, turns + 1):
        for tick, name in enumerate(list(jobs) * len(jobs)):
            if not jobs[name].has_room and plan_turn(jobs[name], company(*jobs.values())).is_clear:
                woke = {"woke": turn + tick / 1000, "work_waiting": False, "yields": True}
                jobs[name] = replace(jobs[name], kept_bytes=None, **woke)
        awake = [job for job in jobs.values() if job.has_room]
        assert sum(job.memory_bytes for job in awake) <= GPU.memory_bytes
        served.update(key for job in awake for key in (job.job, job.uid))
        plans = [plan_turn(j, company(*jobs.values())) for j in jobs.values() if not j.has_room]
        for job in (job for plan in plans for job in plan.to_park):
            jobs[job.job] = replace(job, kept_bytes=GIB, work_waiting=True, yields=False)
    return served


@pytest.mark.parametrize("gib", [5, 30, 60])
def test_a_user_with_three_jobs_gets_no_more_than_a_user_with_one(gib):
    jobs = [*(background(f"a{n}", 1, gib) for n in range(3)), background("b3", 2, gib)]
    served = turns_by_user(jobs, 60)
    assert served[1] == pytest.approx(served[2], abs=3)
    assert min(served[f"a{n}"] for n in range(3)) >= 9


def test_a_user_alone_has_all_jobs_awake_that_fit():
    assert turns_by_user([background(f"a{n}", 1, 20) for n in range(3)], 5)[1] == 15


@given(st.lists(st.tuples(st.integers(1, 3), st.integers(2, 70)), min_size=1, max_size=5))
def test_no_job_starves(wishes):
    jobs = [background(f"j{n}", uid, gib) for n, (uid, gib) in enumerate(wishes)]
    served = turns_by_user(jobs, 30)
    assert all(served[job.job] >= 2 for job in jobs)


def test_a_newcomer_s_context_may_neither_shut_another_out_nor_pass_a_tenth_of_the_device():
    offer = Background(least_bytes=2 * GIB).grant_on(Device(GPU))
    assert "to go on" in admission_refusal(offer, company(background("a1", 1, 79)))
    small = [background(f"a{n}", 1, 2) for n in range(8)]
    assert admission_refusal(offer, company(*small[:7])) is None
    assert "contexts of 8 jobs" in admission_refusal(offer, company(*small))


def test_in_the_queue_the_user_with_fewer_background_jobs_goes_first():
    first, second = (Waiter(uid=n, ticket=n, pid=n, user="", background=True) for n in (1, 2))
    leases = Leases({"gpu": (background("a1", 1, 2),)}, (first, second))
    assert ahead_in_background(leases, 1, 1) == [second]
    assert ahead_in_background(leases, 2, 2) == leases.ahead(None) == []
