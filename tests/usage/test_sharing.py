"""Dividing a device among its jobs."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuyard.host.occupants import Occupant
from gpuyard.model.gpu import Device, Gpu, Process
from gpuyard.model.lease import Holder
from gpuyard.usage.history_format import JobRun
from gpuyard.usage.sharing import Stake, credits_of, stakes_in

GPU = Device(Gpu(index=0, memory_bytes=100, sm_count=100))
SERVERS = [
    Process(pid=90, user="a", command="nvidia-cuda-mps-server"),
    Process(pid=91, user="b", command="/usr/bin/nvidia-cuda-mps-server"),
]


def stake(user, pid=None, soft=False):
    run = JobRun(id=f"{user}{pid}", kind="lease", user=user)
    return Stake(run, 0.25, frozenset([pid] if pid else []), soft)


@pytest.mark.parametrize(
    ("stakes", "busy", "expected"),
    [
        ([stake("a", 1), stake("b")], None, [(1, "job"), (0, "job")]),
        ([stake("a", 1), stake("b", 2)], {1: 0.8}, [(1, "job"), (0, "job")]),
        ([stake("a", 1), stake("b", 2)], {1: 0.75, 2: 0.25}, [(0.75, "job"), (0.25, "job")]),
        ([stake("a", 1), stake("b", 2)], None, [(0.5, "device")] * 2),
        ([stake("a", 1), stake("b", 2)], {}, [(0.5, "device")] * 2),
        ([stake("a", 1), stake("b", 2)], {7: 1}, [(0.5, "device")] * 2),
        ([stake("a"), stake("b")], None, [(0.5, "device")] * 2),
        ([stake("a", 1), stake("a", 2)], None, [(0.5, "user")] * 2),
        ([stake("a", 1, True), stake("b", 2, True)], {91: 1}, [(0, "job"), (1, "job")]),
        (
            [stake("a", 1, True), stake("a", 2, True), stake("b", 3)],
            {90: 0.5, 3: 0.5},
            [(0.25, "user"), (0.25, "user"), (0.5, "job")],
        ),
    ],
)
def test_work_is_divided_where_the_driver_allows_and_else_marked(stakes, busy, expected):
    assert credits_of(stakes, busy, SERVERS) == expected


@given(st.lists(st.tuples(st.integers(1, 100), st.integers(0, 100)), max_size=4), st.integers(0, 3))
def test_a_device_is_never_held_more_than_once(caps, strays):
    leased = [
        Occupant(Holder(job=str(number), memory_bytes=memory, sms=sms), ())
        for number, (memory, sms) in enumerate(caps)
    ]
    others = [Occupant(None, (Process(pid=pid),)) for pid in range(strays)]
    shares = [found.share for found in stakes_in([(GPU, leased + others)])]
    asked = [max(both) / 100 for both in caps]
    assert sum(shares) == pytest.approx(1 if strays else min(1, sum(asked)))
    if sum(asked) <= 1:
        assert shares[: len(caps)] == pytest.approx(asked)


def test_the_processes_of_a_slurm_job_are_one_run():
    processes = [Process(pid=1, slurm_job="7"), Process(pid=2, slurm_job="7")]
    (found,) = stakes_in([(GPU, [Occupant(None, (process,)) for process in processes])])
    assert (found.run.name, found.share, found.pids) == ("7", 1, {1, 2})


@pytest.mark.parametrize(
    ("busy_share", "expected"),
    [(0.125, [(0.25, "job"), (0.75, "job")]), (None, [(0.5, "device")] * 2)],
)
def test_under_mps_the_gate_s_time_tells_a_lender_s_work_from_a_borrower_s(busy_share, expected):
    run = JobRun(id="b", kind="lease", user="a", background=True)
    stakes = [stake("a", 1, True)._replace(busy_share=busy_share), Stake(run, 0, {2}, True)]
    assert credits_of(stakes, {90: 0.5}, SERVERS) == expected
