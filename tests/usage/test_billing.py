"""A job that reserves little is billed for no less than it did."""

import pytest

from benchmarks.made_up_history import device_info, write_file
from gpuyard.usage.history_format import JobRun, Minute, Part

MARCH = 1_740_830_400


@pytest.fixture
def billed(on, tmp_path):
    def hours_of(*jobs, known_for="job", credits=(), uncapped=True, **activity):
        """An hour of one GPU. Each job is its user and the share that it reserved."""
        runs = tuple(
            JobRun(id=str(number), kind="lease", user=user, uncapped=uncapped)
            for number, (user, _) in enumerate(jobs)
        )
        parts = tuple(Part(str(n), share, known_for) for n, (_, share) in enumerate(jobs))
        hour = Minute(
            device="0",
            time=MARCH,
            seconds=3600,
            parts=parts,
            runs=runs,
            credits=credits,
            **activity,
        )
        write_file(tmp_path / "history", MARCH, [device_info("0"), hour])
        report = on(None).json("report", tmp_path / "history", "--price", 1)
        costs = {group["name"]: group["cost"] for group in report["groups"]}
        assert sum(job["cost"] for job in report["jobs"]) == pytest.approx(sum(costs.values()))
        assert report["total"]["cost"] == pytest.approx(sum(costs.values()))
        return pytest.approx(costs, abs=1e-5)

    return hours_of


def test_the_bill_is_the_larger_of_what_was_reserved_and_what_was_done(billed):
    assert billed(("a", 0.01), sm_active=0.94) == {"a": 0.94}
    assert billed(("a", 0.5), sm_active=0.2) == {"a": 0.5}


def test_an_idle_neighbour_pays_nothing_for_the_work(billed):
    jobs = ("busy", 0.01), ("idle", 0.1)
    assert billed(*jobs, credits=(1, 0), sm_active=0.9) == {"busy": 0.9, "idle": 0.1}


def test_work_that_cannot_be_divided_is_billed_once(billed):
    assert billed(("a", 0.01), ("a", 0.02), known_for="user", sm_active=0.9) == {"a": 0.9}
    assert billed(("a", 0.06), ("a", 0.9), known_for="user", sm_active=0.9) == {"a": 0.96}
    jobs = ("a", 0.01), ("b", 0.01)
    assert billed(*jobs, known_for="device", sm_active=0.9) == {"a": 0.45, "b": 0.45}


@pytest.mark.parametrize("activity", [{"gpu_util": 0.8}, {"gr_active": 0.8, "sm_active": 0.01}])
def test_a_job_with_no_cap_on_sms_pays_for_the_time_in_which_its_kernels_run(billed, activity):
    assert billed(("a", 0.01), **activity) == {"a": 0.8}
    assert billed(("a", 0.25), uncapped=False, **activity) == {"a": 0.25}
