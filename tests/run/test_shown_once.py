"""Leases and waiters in `status`, `top` and /metrics."""

import asyncio
import subprocess
import sys

import pytest

from gpuyard.backend import open_node
from gpuyard.host.occupants import Occupancy
from gpuyard.model.gpu import usable_devices
from gpuyard.model.units import GIB
from tests.exporter.serving import scrape, serving
from tests.jobs import HOLD, holders
from tests.servers import until
from tests.top.screen import top


@pytest.fixture
def busy(on, start):
    """A soft slice with a process, one without, and a waiter for the whole GPU."""
    yard, soft = on("h200"), ("run", "--soft", "--mem", "8G", "--sms", 32)
    working = start(yard.argv(*soft, "gpuyard", "sim", "job", "narrow", "--duration", 200))
    assert any("job runs" in line for line in working.stderr)
    start(yard.argv(*soft, *HOLD)).stdout.readline()
    waiter = start(yard.argv("run", "--wait", "--gpus", 1, "true"))
    waiter.stderr.readline()
    yield yard, sorted(holders(yard), key=lambda holder: holder.since), waiter
    waiter.kill()
    working.terminate()
    working.wait(60)


def test_status_lists_each_job_once_with_its_caps_and_then_the_queue(busy):
    yard, jobs, waiter = busy
    text, state = yard("status").stdout, yard.json("status")
    assert [text.count(f"pid {job.pid}") for job in jobs] == [1, 1]
    assert text.count("soft slice of 8.0 GiB and 32 SMs") == 2
    assert f"1. {jobs[0].user} (pid {waiter.pid}) for" in text
    assert "mps-server" not in text
    (gpu,) = state["gpus"]
    assert [(one["pid"], one["lease"]) for one in gpu["processes"]] == [(jobs[0].pid, jobs[0].job)]
    assert {(one["id"], one["sms"]) for one in gpu["leases"]} == {(job.job, 32) for job in jobs}
    assert [one["pid"] for one in state["waiting"]] == [waiter.pid]


def test_top_shows_them_too(busy):
    yard, jobs, waiter = busy

    async def watch():
        async with top(yard.sim) as (pilot, shows):
            await pilot.resize_terminal(100, 30)
            await shows(f"1 waiting; first: {jobs[0].user} (pid {waiter.pid})")
            return await shows("soft slice of 8.0 GiB and 32 SMs")

    screen = asyncio.run(watch())
    assert [screen.count(f" {job.pid} ") for job in jobs] == [1, 1]
    assert "mps-server" not in screen


def test_the_metrics_have_leases_caps_and_waiters(busy):
    yard, jobs, waiter = busy
    with serving(yard) as (url, _):

        def values(name):
            return [series.value for series in scrape(url, f"gpuyard_{name}")]

        assert values("lease_gpus") == pytest.approx([32 / 132] * 2, abs=1e-5)
        assert (values("lease_sms"), values("lease_memory_bytes")) == ([32] * 2, [8 * GIB] * 2)
        assert values("device_processes") == values("waiting_jobs") == values("queue_length") == [1]
        assert len(values("process_memory_bytes")) == 1
        (series,) = scrape(url, "DCGM_FI_PROF_SM_ACTIVE")
        assert series.labels["lease"].split(",") == sorted(job.job for job in jobs)
        waiter.kill()
        until(lambda: (values("queue_length"), values("waiting_jobs")) == ([0], []))


def test_without_leases_status_loads_nothing_to_match_them(on):
    on("h200")("sim", "load", 0, "narrow")
    argv = [sys.executable, "-X", "importtime", *on("h200").argv("status")[1:]]
    loaded = subprocess.run(argv, capture_output=True, text=True, check=True).stderr
    assert "gpuyard.status.view" in loaded
    assert "gpuyard.run.fairness.queue" not in loaded


def test_a_process_that_ends_between_two_looks_is_no_stray(on, start):
    yard = on("h200")
    run = start(yard.argv("run", "gpuyard", "sim", "job", "narrow", "--duration", 200))
    assert any("job runs" in line for line in run.stderr)
    with open_node(yard.sim) as node:
        (device,), occupancy = usable_devices(node.gpus()), Occupancy(node.host)
    occupancy.refresh()
    assert [job.processes for job in occupancy.on(device, device.processes)] == [device.processes]
    run.terminate()
    run.wait(60)
    occupancy.refresh()
    assert occupancy.on(device, device.processes) == []
