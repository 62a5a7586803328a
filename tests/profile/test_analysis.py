import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuyard.model.errors import BadInput
from gpuyard.model.units import GIB
from gpuyard.profile.analysis import analyse
from gpuyard.profile.load import demand_of, load_run
from gpuyard.profile.recording.records import End, Trial
from gpuyard.profile.slowdown import predict_slowdown, slowdown_on
from gpuyard.sim.loads import LOADS
from tests.nodes import recording


@pytest.fixture
def report(tmp_path):
    def of(*devices, limit=1.2, need=None, **more):
        return analyse(load_run(recording(tmp_path / "run", *devices, **more)), limit, need)

    return of


def test_start_up_is_left_out_even_with_a_burst_in_it(report):
    opening = ["idle"] * 5 + ["transfer-bound"] * 5 + ["compute-bound"] + ["idle"] * 19
    (device,) = report(opening + ["narrow"] * 20 + ["idle"] * 3).devices
    assert (device.verdict, device.startup_s, device.seconds) == ("narrow", 31, 18)
    assert device.sm_active == pytest.approx(0.195)
    assert [phase.verdict for phase in device.phases][-2:] == ["narrow", "idle"]


@pytest.mark.parametrize(("exit_code", "hung"), [(0, False), (137, True), (None, True)])
def test_a_job_that_holds_memory_long_after_its_work_may_have_hung(tmp_path, exit_code, hung):
    run = load_run(recording(tmp_path / "run", ["compute-bound"] * 20 + ["idle"] * 180))
    run.series[0]["job_memory_bytes"][:] = 2 * GIB
    end = None if exit_code is None else End(time=0, exit_code=exit_code)
    (device,) = analyse(replace(run, end=end)).devices
    assert ("still for 3 min while 2.0 GiB stayed held" in device.lead) == hung
    assert (device.seconds, device.verdict) == (19, "compute-bound")
    assert "The last 3 min, with no work on the GPU, are left out." in device.notes


@pytest.mark.parametrize("kind", ["idle", "narrow"])
def test_what_ran_before_the_job_came_is_not_its_work(tmp_path, kind):
    run = load_run(recording(tmp_path / "run", ["compute-bound"] * 20 + [kind] * 10))
    run.series[0]["job_processes"][:] = [0] * 20 + [1] * 10
    (device,) = analyse(run).devices
    assert device.verdict == kind and device.startup_s >= 20


def test_pauses_in_the_work_are_not_start_up(report):
    (device,) = report((["full-wide"] * 2 + ["idle"] * 6) * 6).devices
    assert (device.verdict, device.startup_s) == ("starved", 0)
    assert "stood still 5 times, for 30 s" in device.evidence[-1]
    assert "in those pauses" in device.advice[0]


def test_the_room_for_more_such_jobs_is_counted_in_the_job_s_own_memory(report):
    (device,) = report(["narrow"] * 5, memory_used_bytes=100 * GIB).devices
    assert "40.4 GiB of memory is free, enough for 21 such jobs" in device.advice[0]


@pytest.mark.parametrize(("kind", "pays"), [("narrow", True), ("compute-bound", False)])
def test_batch_is_named_where_copies_would_pay(report, kind, pays):
    assert ("gpuyard batch" in report([kind] * 5).devices[0].advice[-1]) == pays


def test_one_pause_does_not_make_a_matmul_starved(report):
    (device,) = report(["compute-bound"] * 3 + ["idle"] * 4 + ["compute-bound"] * 2).devices
    assert (device.verdict, device.sm_active) == ("compute-bound", pytest.approx(0.521, abs=0.001))
    assert "stood still once, for 4.0 s or 44% of the run" in device.notes[0]
    (device,) = report(["starved"] * 3 + ["idle"] * 4 + ["starved"] * 2).devices
    assert (device.verdict, "profile --lines" in device.advice[0]) == ("starved", True)


@pytest.mark.parametrize(
    ("kind", "memory_gib", "limit", "profile"),
    [
        ("one-block", 2, 1.2, "1g.18gb"),
        ("one-block", 15.9, 1.2, "1g.35gb"),
        ("one-block", 40, 1.2, "3g.71gb"),
        ("one-block", 80, 1.2, None),
        ("narrow", 2, 1.2, "3g.71gb"),
        ("narrow", 2, 1.5, "1g.35gb"),
        ("half-wide", 2, 1.2, None),
        ("compute-bound", 2, 1.2, None),
        ("memory-bound", 2, 1.5, None),
    ],
)
def test_smallest_slice(report, kind, memory_gib, limit, profile):
    (device,) = report([kind] * 10, memory_gib=memory_gib, limit=limit).devices
    assert device.recommended == profile
    assert (profile or "whole GPU") in device.recommendation


def test_idle_time_does_not_dilute_a_burst(report):
    (device,) = report((["compute-bound"] + ["idle"] * 30) * 4).devices
    assert device.slices[0].slowdown > 7


def test_bandwidth_limits_a_memory_bound_job(report):
    slices = {fit.profile: fit for fit in report(["memory-bound"] * 9).devices[0].slices}
    assert slices["1g.18gb"].slowdown == pytest.approx(0.86 * 8)
    assert slices["4g.71gb"].slowdown == pytest.approx(0.86 * 2)


def test_a_job_at_the_power_limit_is_expected_to_regain_its_clock(report):
    clocks = {"sm_clock_mhz": 1485, "max_sm_clock_mhz": 1980}
    smallest = report(["compute-bound"] * 9, **clocks).devices[0].slices[0]
    assert smallest.slowdown == pytest.approx(5.9, rel=0.05)
    assert smallest.slowdown_cautious > 7.5


def test_reserved_memory_is_an_unknown_need_until_given(report, tmp_path):
    (device,) = report(["one-block"] * 9, memory_gib=126).devices
    assert (device.memory_need_bytes, device.recommended, device.slices[0].fits) == (None,) * 3
    assert "--mem" in device.recommendation
    with pytest.raises(BadInput, match="how much memory"):
        demand_of(tmp_path / "run")
    assert demand_of(tmp_path / "run", memory_bytes=20 * GIB).profiles[0] == "1g.35gb"


def test_several_gpus_get_no_slice_and_the_laggard_is_named(report):
    result = report(["one-block"] * 9, ["compute-bound"] * 9, ["one-block"] * 9)
    assert not any(device.slices for device in result.devices)
    assert "NCCL" in result.notes[0]
    assert "GPU 1 lags" in result.notes[0]


def test_suspect_samples_give_no_slice(report):
    (device,) = report(["one-block"] * 9, suspect="it reads 1.29").devices
    assert (device.verdict, device.slices) == ("unknown", ())


@given(st.lists(st.sampled_from([kind for kind in LOADS if LOADS[kind].graphics]), min_size=1))
def test_less_of_the_gpu_is_never_faster(kinds):
    with tempfile.TemporaryDirectory() as folder:
        (series,) = load_run(recording(Path(folder, "run"), kinds)).series
    small, large, whole = (predict_slowdown(series, share, share) for share in (1 / 8, 1 / 2, 1))
    assert small.cautious >= small.expected >= large.expected >= whole.expected == 1
    assert small.cautious >= large.cautious >= whole.cautious == 1


@pytest.mark.parametrize(
    ("received", "sent", "hidden"),
    [
        (90e6, 10e6, True),
        (45e6, 5e6, True),
        (1e6, 1e6, False),
        (340e6, 21e6, False),
        (90e6, 90e6, False),
    ],
    ids=["launches", "a slow host's launches", "a graph", "inputs", "inputs and outputs"],
)
def test_idle_time_hides_slower_kernels_only_behind_launches(tmp_path, received, sent, hidden):
    (series,) = load_run(recording(tmp_path / "run", ["starved"] * 9)).series
    series["pcie_rx_bytes_s"][:], series["pcie_tx_bytes_s"][:] = received, sent
    assert (predict_slowdown(series, 1 / 4, 1).cautious <= 1.2) == hidden


@pytest.mark.parametrize(
    ("activity", "sms", "measured", "fits"),
    [
        ((0.38, 0.18, 0.07, 0.05, 0.04), 26, 1.23, False),
        ((0.62, 0.45, 0.21, 0.14, 0.13), 60, 1.23, False),
        ((0.54, 0.38, 0.14, 0.10, 0.18), 60, 1.08, True),
        ((0.46, 0.36, 0.18, 0.09, 0.21), 60, 1.04, True),
    ],
    ids=["DeepLab", "MPNet", "DistilBERT in training", "ALBERT"],
)
def test_launch_bound_jobs_as_an_h100_ran_them(tmp_path, activity, sms, measured, fits):
    (series,) = load_run(recording(tmp_path / "run", ["starved"] * 9)).series
    names = ("gr_active", "sm_active", "sm_occupancy", "tensor_active", "dram_active")
    for name, value in zip(names, activity, strict=True):
        series[name][:] = value
    series["pcie_rx_bytes_s"][:], series["pcie_tx_bytes_s"][:] = 120e6, 14e6
    cautious = predict_slowdown(series, sms / 132, 1).cautious
    assert (cautious <= 1.2) == fits
    assert cautious == pytest.approx(measured, abs=0.2)


def test_a_slice_that_only_the_expected_figure_allows_is_offered_as_a_try(report):
    (device,) = report(["starved"] * 9, limit=1.25).devices
    assert device.recommended is None
    assert "3g.71gb is worth a try" in device.recommendation


def test_a_slice_is_not_counted_on_for_bandwidth_that_was_not_measured(tmp_path):
    (series,) = load_run(recording(tmp_path / "run", ["one-block"] * 9)).series

    def cautious(dram_active):
        series["sm_active"][:], series["dram_active"][:] = 0.03, dram_active
        return predict_slowdown(series, 1 / 8, 1 / 8).cautious

    assert cautious(0) < cautious(0.13) <= cautious(float("nan")) < 2


@pytest.mark.parametrize(("dram_active", "measured"), [(0.8, True), (float("nan"), False)])
def test_unknown_bandwidth_is_not_expected_to_be_none(tmp_path, dram_active, measured):
    (series,) = load_run(recording(tmp_path / "run", ["narrow"] * 9)).series
    series["dram_active"][:] = dram_active
    trial = Trial(sms=16, memory_bytes=GIB, slowdown=1.1, low=1, high=1.2, runs=1, rate_from="rate")
    assert slowdown_on(series, [trial], 16) == (1.1, 1.1, True)
    tried, predicted = (slowdown_on(series, trials, 16, 1 / 8) for trials in ([trial], []))
    assert min(tried.expected, predicted.expected) > 5 and tried.measured == measured
