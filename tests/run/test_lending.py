"""Lending through `run`: the real library on a stand-in driver, and `sim job`."""

import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import closing

import psutil
import pytest

from gpuyard.backend import open_node
from gpuyard.host.socket_names import connect
from gpuyard.model.units import GIB, MIB
from gpuyard.run.lending.lender import page_address
from gpuyard.run.lending.page import Page
from tests.exporter.serving import scrape, serving
from tests.jobs import holders, leases
from tests.nodes import workloads_file
from tests.run.keeping_jobs import (
    RESTING,
    await_state,
    holder_of,
    holding,
    resting,
    set_host_memory,
)
from tests.sandbox import AS_NOBODY, require_root
from tests.servers import until

BACKGROUND = ("--background", "--mem", "8G")
LENDERS = [("--lend",), ("--lend", "--soft", "--mem", "8G"), ("--lend", "--share", "--mem", "8G")]


def is_blocked(book, for_s=0.7):
    return not book.has_result(for_s)


def gated_pair(notebook, flags=LENDERS[0]):
    """Once the lender's work is seen to hold the other up."""
    lender, borrower = notebook(*flags), notebook(*BACKGROUND)
    until(lambda: lender("launch(0.3)") == 0 and borrower("timed(launch)") > 0.1)
    return lender, borrower


def test_a_background_job_gives_way_and_goes_on_where_it_was(yard, start, notebook):
    book = notebook(*BACKGROUND)
    for count in (2, 3):
        owner = holding(yard, start, "--gpus", "1")
        assert book("where()") == (0, 8)
        assert f"(pid {owner.pid})" in book.await_line("parked, to give way")
        book.begin("step()")
        assert is_blocked(book)
        assert holder_of(yard, book.pid).state == "parked" and not leases(yard).queue
        owner.stdin.close()
        assert book.result() == count
    assert book("cuda.stand_in_kernels_on_host()") == 0


def test_its_room_on_the_host_is_ready_before_it_is_needed(yard, notebook):
    book = notebook(*BACKGROUND)
    until(lambda: book("where()") == (8, 8))
    until(lambda: holder_of(yard, book.pid).pinning_bytes == 8 * GIB - 8 * MIB)


@pytest.mark.parametrize("flags", LENDERS)
def test_nothing_is_launched_while_a_lender_works_though_it_never_synchronizes(notebook, flags):
    lender, borrower = gated_pair(notebook, flags)
    lender("launch(2)")
    borrower.begin("launch()")
    before = sum(psutil.Process(borrower.pid).cpu_times()[:2])
    assert is_blocked(borrower, 1.5)
    assert sum(psutil.Process(borrower.pid).cpu_times()[:2]) - before < 0.1
    assert borrower.result() == 0
    assert borrower("where()")[0] == 8


@pytest.mark.parametrize("number", [signal.SIGSTOP, signal.SIGKILL])
def test_a_lender_that_is_stopped_or_killed_at_work_does_not_keep_the_gate_shut(notebook, number):
    lender, borrower = gated_pair(notebook)
    lender("launch(600)")
    borrower.begin("launch()")
    assert is_blocked(borrower)
    os.kill(lender.pid, number)
    assert borrower.result() == 0


def test_the_gate_shuts_again_when_a_stopped_lender_goes_on(notebook):
    lender, borrower = gated_pair(notebook)
    lender("launch(600)")
    os.kill(lender.pid, signal.SIGSTOP)
    assert borrower("launch()") == 0
    os.kill(lender.pid, signal.SIGCONT)
    time.sleep(0.2)
    borrower.begin("launch()")
    assert is_blocked(borrower)


def test_a_stopped_borrower_holds_up_no_lender(notebook):
    lender, borrower = gated_pair(notebook)
    os.kill(borrower.pid, signal.SIGSTOP)
    assert lender("[step() for _ in range(50)][-1]") > 50


def test_a_borrower_keeps_one_long_kernel_in_flight_where_a_plain_job_keeps_all(notebook):
    burst = "[launch(0.05) for _ in range(8)], step(), cuda.stand_in_most_us_in_flight()"
    lender, borrower = gated_pair(notebook)
    borrower(burst)  # in which it learns their time
    assert borrower(burst)[-1] <= 100_000
    assert lender(burst)[-1] >= 300_000


def test_a_job_held_at_the_gate_can_be_interrupted_and_cancelled(yard, notebook):
    lender, borrower = gated_pair(notebook)
    lender("launch(600)")
    borrower.begin("launch()")
    assert is_blocked(borrower)
    os.kill(borrower.pid, signal.SIGINT)
    assert borrower.result() == "interrupted"
    yard("queue", "cancel", borrower.pid)
    assert borrower.process.stdout.readline().startswith("saved")


def test_a_lender_that_comes_later_shuts_the_gate_and_parks_nobody(yard, notebook):
    borrower = notebook(*BACKGROUND)
    lender = notebook(*LENDERS[1])
    until(lambda: lender("launch(0.3)") == 0 and borrower("timed(launch)") > 0.1)
    assert "parked," not in borrower.end()[1]


def test_the_gate_outlasts_the_lender_s_keeper(yard, notebook):
    lender, borrower = gated_pair(notebook)
    os.kill(keeper := holder_of(yard, lender.pid).keeper, signal.SIGKILL)
    until(lambda: holder_of(yard, lender.process.pid).keeper != keeper)
    time.sleep(1)
    until(lambda: lender("launch(0.3)") == 0 and borrower("timed(launch)") > 0.1)


def test_a_lender_without_a_cap_sees_the_lent_memory_as_free_and_takes_it_back(
    yard, notebook, tmp_path, monkeypatch
):
    monkeypatch.setenv("STAND_IN_FULL", str(full := tmp_path / "full"))
    lender = notebook("--lend")
    alone = lender("free_mib()")
    borrower = notebook(*BACKGROUND)
    until(lambda: lender("free_mib()") == alone + 8)  # each has a stand-in device of its own
    os.kill(keeper := holder_of(yard, borrower.pid).keeper, signal.SIGSTOP)
    os.kill(psutil.Process(keeper).ppid(), signal.SIGSTOP)
    os.kill(keeper, signal.SIGSTOP)
    full.touch()
    lender.begin("allocate(4)")
    assert is_blocked(lender)
    full.unlink()
    os.kill(psutil.Process(keeper).ppid(), signal.SIGCONT)
    os.kill(keeper, signal.SIGCONT)
    assert lender.result() == 0
    assert borrower("where()") == (0, 8)
    assert "needed by" in borrower.await_line("to give way")


def test_without_mps_the_library_holds_a_background_job_to_its_memory(notebook):
    book = notebook("--background", "--mem", "600M")
    assert book("free_mib(), allocate(100), allocate(70)") == (80, 2, 0)
    assert "cap is 600 MiB, and it has 520 MiB" in book.await_line("refused")


def test_a_stopped_background_job_gives_way_too_and_stays_stopped(yard, start, notebook):
    book = notebook(*BACKGROUND)
    os.kill(book.pid, signal.SIGSTOP)
    holding(yard, start, "--gpus", "1")
    until(lambda: psutil.Process(book.pid).status() == psutil.STATUS_STOPPED)
    os.kill(book.pid, signal.SIGCONT)
    assert book("where()") == (0, 8)


def test_a_job_that_could_never_give_way_is_ended_as_it_begins(notebook):
    book = notebook(*BACKGROUND)
    book("allocate(2, 'cuMemAllocManaged')")
    assert "since it uses managed memory. Drop --background" in book.await_line("ending the job")
    assert book.end()[0] == 1


def test_a_parked_job_takes_its_room_back_from_a_background_job(yard, notebook):
    owner = notebook("--park-after", "0.3s")
    await_state(yard, owner.pid, "parked")
    borrower = notebook(*BACKGROUND)
    assert owner("step()") == 2
    assert borrower("where()") == (0, 8)
    assert borrower("step()") == 2  # once the owner is parked again


def test_nothing_is_lent_unless_its_holder_says_so(yard, start):
    holding(yard, start, "--soft", "--mem", "8G")
    said = yard("run", *BACKGROUND, "true", code=1).stderr
    assert "leased to" in said and "--wait" in said


def test_it_is_admitted_only_if_the_host_could_hold_all_of_them(yard, start):
    set_host_memory(yard, available_mib=12 << 10)
    holding(yard, start, *BACKGROUND)
    assert "the host has too little memory" in yard("run", *BACKGROUND, "true", code=1).stderr


def test_it_counts_against_no_quota_and_holds_up_no_waiter(yard, start, policy):
    policy("limits: {gpus: 1}")
    first = holding(yard, start, "--gpus", "1")
    waiting = start(yard.argv("run", "--wait", *BACKGROUND, "sleep", "600"))
    until(lambda: leases(yard).queue)
    later = start(yard.argv("run", "--wait", "--gpus", "1", "echo", "in"))
    until(lambda: [one.background for one in leases(yard).queue] == [False, True])
    first.stdin.close()
    assert later.stdout.readline() == "in\n"
    until(lambda: [holder.starter for holder in holders(yard)] == [waiting.pid])
    yard("run", "--gpus", "1", "true")


def test_it_gives_way_to_a_process_without_a_lease(yard, start):
    job = start(
        yard.argv("run", *BACKGROUND, "--", "gpuyard", "sim", "job", "narrow", "--duration", "1h")
    )
    assert any("job runs on" in line for line in job.stderr)
    stray = start(yard.argv(*RESTING[1:], "1G"))
    await_state(yard, job.pid, "parked")
    stray.kill(), stray.wait()
    await_state(yard, job.pid, "running")


def test_jobs_that_do_not_fit_together_take_turns(yard, start):
    job = ("gpuyard", "sim", "job", "narrow", "--mem", "90G", "--duration")
    first = start(yard.argv("run", "--background", "--mem", "100G", "--", *job, "1h"))
    assert any("job runs on" in line for line in first.stderr)
    assert "takes turns" in yard("run", "--background", "--mem", "100G", "--", *job, "1s").stderr
    await_state(yard, first.pid, "running")


def test_mps_is_chosen_only_beside_one_s_own_soft_lenders_and_the_risk_is_told(yard, start):
    def planned():
        done = yard("run", "--dry-run", *BACKGROUND, "true")
        return "CUDA_MPS_CLIENT_PRIORITY=1" in done.stdout, "GPU fault" in done.stderr

    assert planned() == (False, False)
    holding(yard, start, *LENDERS[1])
    assert planned() == (True, True)
    holding(yard, start, *LENDERS[2])
    assert planned() == (False, False)


def test_launches_whose_time_is_not_known_yet_do_not_delay_giving_way(notebook):
    book = notebook(*BACKGROUND)
    assert book("[launch(0.1) for _ in range(20)], cuda.stand_in_most_us_in_flight()")[-1] < 600_000


def test_a_kernel_that_never_ends_does_not_stop_later_launches_for_good(notebook):
    book = notebook(*BACKGROUND)
    assert book("[launch(600), *(launch() for _ in range(3))]") == [0] * 4


def test_work_that_began_before_the_borrower_came_shuts_the_gate(notebook):
    lender = notebook("--lend")
    borrower = notebook(*BACKGROUND)
    borrower.end()
    lender("time.sleep(0.5), launch(600)")
    late = notebook(*BACKGROUND, ready=False)
    late.begin("time.sleep(0.5), begin()")
    assert is_blocked(late, 2)


def test_a_parked_lender_takes_its_memory_back_to_wake(yard, start):
    job = ("--", "gpuyard", "sim", "job", "narrow", "--mem", "100G")
    lender = start(yard.argv("run", "--lend", "--park-after", "0.2s", *job, "--idle-for", "12s"))
    assert any("is parked" in line for line in lender.stderr)
    borrower = start(yard.argv("run", "--background", "--mem", "101G", *job, "--duration", "1h"))
    assert any("job runs on" in line for line in borrower.stderr)
    assert lender.wait(60) == 0


def test_a_background_job_whose_memory_was_taken_waits_and_does_not_fail(
    yard, start, notebook, tmp_path, monkeypatch
):
    monkeypatch.setenv("STAND_IN_FULL", str(full := tmp_path / "full"))
    book = notebook(*BACKGROUND)
    full.touch()
    book.begin("allocate(4)")
    stray = start(yard.argv(*RESTING[1:], "1G"))
    await_state(yard, book.pid, "parked")
    full.unlink()
    stray.kill(), stray.wait()
    assert book.result() == 0


def test_a_job_without_the_library_is_ended_too(yard, start):
    job = ("env", "-u", "GPUYARD_JOB_FOLDER", *RESTING, "1G")
    process = start(yard.argv("run", *BACKGROUND, "--", *job))
    assert "lacks gpuyard's library" in process.stderr.read() and process.wait() == 1


def test_a_job_that_began_parked_gives_way_after_its_keeper_was_killed(yard, start, notebook):
    large = ("--background", "--mem", "100G")
    first, second = notebook(*large), notebook(*large)
    first.end()
    os.kill(keeper := holder_of(yard, second.pid).keeper, signal.SIGKILL)
    starter = second.process.pid  # the only pid that the lease has until the deputy speaks
    until(lambda: (now := holder_of(yard, starter)).keeper != keeper and now.has_room)
    holding(yard, start, "--gpus", "1")
    assert second("where()") == (0, 8)


def test_only_a_background_job_s_keeper_is_given_the_page(yard, notebook):
    job = holder_of(yard, notebook("--lend").pid).job
    with open_node(yard.sim) as node, connect(node.host, page_address(job)) as visitor:
        visitor.setblocking(True)
        assert socket.recv_fds(visitor, 64, 1)[:2] == (b"", [])


def test_the_bound_on_work_in_flight_holds_after_more_new_kernels_than_it_has_marks(notebook):
    book = notebook(*BACKGROUND)
    book("launch(0.3), [launch(number / 1e6) for number in range(1, 200)], step()")
    book("cuda.stand_in_most_us_in_flight()")
    assert book("[launch(0.1) for _ in range(20)], cuda.stand_in_most_us_in_flight()")[-1] < 600_000


def working(yard, start, *flags, more=()):
    job = ("gpuyard", "sim", "job", "narrow", "--duration", "1h", *more)
    process = start(yard.argv("run", *flags, "--", *job))
    assert any("job runs on" in line for line in process.stderr)
    return process


def test_background_work_is_shown_and_won_back_and_only_the_lender_is_billed(yard, start, tmp_path):
    lender = holder_of(yard, resting(yard, start, "8G", "--lend", "--park-after", "1h").pid)
    borrower = holder_of(yard, working(yard, start, *BACKGROUND).pid)
    assert [(one["background"], one["lends"]) for one in yard.json("queue")["holders"]] in (
        [(False, True), (True, False)],
        [(True, False), (False, True)],
    )
    assert "8.0 GiB (background)" in yard("queue").stdout and "all (lends)" in yard("queue").stdout
    assert "in the background with 8.0 GiB" in yard("status").stdout
    with serving(yard, "--record", tmp_path / "history") as (url, _):
        (marked,) = until(lambda: scrape(url, "gpuyard_lease_background"))
        held = {one.labels["lease"]: one.value for one in scrape(url, "gpuyard_lease_gpus")}
        assert marked.labels["lease"] == borrower.job and held == {lender.job: 1, borrower.job: 0}
        time.sleep(3)
    report = yard.json("report", tmp_path / "history", "--price", 2)
    total, jobs = report["total"], {one["id"]: one for one in report["jobs"]}
    assert total["gpu_hours"] == jobs[lender.job]["gpu_hours"] == total["capacity_gpu_hours"]
    assert (jobs[borrower.job]["cost"], jobs[lender.job]["sm_hours"]) == (0, 0)
    assert total["won_back_sm_hours"] == jobs[borrower.job]["won_back_sm_hours"] > 0
    assert "Background jobs borrowed" in yard("report", tmp_path / "history").stdout


def test_a_simulated_borrower_does_no_work_beside_a_lender_that_does(yard, start):
    lender = working(yard, start, "--lend")
    job = ("gpuyard", "sim", "job", "narrow", "--duration", "2s")
    borrower = start(yard.argv("run", *BACKGROUND, "--", *job))
    assert any("job runs on" in line for line in borrower.stderr)
    time.sleep(3)
    assert borrower.poll() is None
    lender.terminate()
    assert borrower.wait(60) == 0


def test_another_user_cannot_write_to_a_lender_s_page_nor_shrink_it():
    require_root("a second user")
    with closing(Page()) as page:
        file = page.to_read
        for attempt in (f"os.open('/proc/self/fd/{file}', os.O_RDWR)", f"mmap.mmap({file}, 8)"):
            argv = [*AS_NOBODY, sys.executable, "-c", f"import mmap, os; {attempt}"]
            done = subprocess.run(argv, pass_fds=[file], capture_output=True, text=True)
            assert "PermissionError" in done.stderr
        with pytest.raises(PermissionError):
            os.ftruncate(page.to_write, 0)


def test_a_drain_waits_for_it_as_for_any_job_and_keeps_new_ones_off(yard, start, tmp_path):
    job = holding(yard, start, *BACKGROUND)
    (tmp_path / "mig.yaml").write_text(
        "version: v1\nmig-configs:\n  a: [{devices: all, mig-enabled: true, mig-devices: {}}]"
    )
    drain = start(yard.argv("mig", "apply", "-f", tmp_path / "mig.yaml", "--drain", "--yes"))
    until(lambda: leases(yard).queue)
    assert "kept clear" in yard("run", *BACKGROUND, "true", code=1).stderr
    job.stdin.close()
    assert drain.wait(60) == 0


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--background"], "needs --mem"),
        ([*BACKGROUND, "--lend"], "does not go with"),
        ([*BACKGROUND, "--park-after", "never"], "gives way by being parked"),
        (["--lend", "--gpus", "2"], "cannot lend: it has several GPUs"),
    ],
)
def test_what_cannot_work_is_refused(on, flags, words):
    assert words in on("dgx-h100")("run", *flags, "true", code=2).stderr


@pytest.fixture
def workloads(tmp_path):
    sleep = {"command": ["sleep", "600"]}
    train = {"memory": "30G", "background": True, "replicas": 2, **sleep}
    return workloads_file(tmp_path, train=train, chat={"memory": "20G", "lend": True, **sleep})


@pytest.mark.parametrize("flags", [(), ("--soft",)])
def test_fit_gives_background_replicas_no_gpu(on, workloads, tmp_path, flags):
    plan = on("dgx-h100").json("fit", workloads, *flags)
    assert (plan["gpus_used"], [one["name"] for one in plan["assignments"]]) == (1, ["chat"])
    assert plan["background"] == [{"name": "train", "replicas": 2, "memory_bytes": 30 * GIB}]
    alone = workloads_file(tmp_path, train={"memory": "30G", "background": True})
    assert on("dgx-h100").json("fit", alone, *flags)["gpus_used"] == 0


def test_up_starts_both_kinds_once_and_a_background_job_is_not_in_its_way(yard, start, workloads):
    holding(yard, start, "--background", "--mem", "130G")
    up = start(yard.argv("up", workloads, "--soft"))
    assert any("Started 3 replicas" in line for line in up.stderr)
    replicas = {(one.workload, one.lends, one.background) for one in holders(yard) if one.workload}
    assert replicas == {("chat", True, False), ("train", False, True)}
    assert "Every replica runs already" in yard("up", workloads, "--soft").stderr
    up.terminate()
    assert up.wait(60) == 0


def test_a_background_replica_with_nothing_to_borrow_stops_no_other(yard, start, tmp_path):
    train = {"memory": "30G", "background": True, "command": ["true"]}
    file = workloads_file(tmp_path, train=train, chat={"memory": "20G", "command": ["sleep", "3"]})
    done = yard.spawn("up", file, "--soft")
    assert "Add `lend: true` to chat" in done.stdout
    assert "train/0 is left out" in done.stderr and "chat/0 exited with 0" in done.stderr
    assert done.returncode == 1


def test_units_lend_and_borrow_and_compose_refuses(yard, workloads, tmp_path):
    yard("fit", workloads, "--soft", "--emit", "systemd", "-o", tmp_path)
    assert " --lend " in (tmp_path / "gpuyard-chat-0.service").read_text()
    assert " --background --mem 30720M " in (tmp_path / "gpuyard-train-1.service").read_text()
    assert "Restart=on-failure" in (tmp_path / "gpuyard-train-1.service").read_text()
    said = yard("fit", workloads, "--emit", "compose", "-o", tmp_path, code=2).stderr
    assert "nothing would make train give way" in said


@pytest.mark.parametrize(
    ("size", "code", "advice"), [("60G", 1, "Add --soft"), ("200G", 2, "Lower")]
)
def test_up_changes_nothing_if_a_background_replica_could_never_run(
    yard, tmp_path, size, code, advice
):
    train = {"memory": size, "background": True, "command": ["true"]}
    chat = {"memory": "20G", "lend": True, "command": ["true"]}
    assert advice in yard("up", workloads_file(tmp_path, train=train, chat=chat), code=code).stderr
    assert not yard.json("status")["gpus"][0]["mig"]["current"]


def test_a_lender_is_billed_for_its_own_time_whatever_its_borrower_does(yard, start, tmp_path):
    job = ("--", "gpuyard", "sim", "job")
    with serving(yard, "--record", tmp_path / "history"):
        times = ("--idle-for", "9s", "--duration", "8s")
        lender = start(yard.argv("run", *LENDERS[1], *job, "narrow", *times))
        assert any("job runs on" in line for line in lender.stderr)
        start(yard.argv("run", *BACKGROUND, *job, "compute-bound", "--duration", "1h"))
        assert lender.wait(60) == 0
    report = yard.json("report", tmp_path / "history")
    assert 3600 * report["total"]["gpu_hours"] == pytest.approx(8, abs=3.5)
    assert report["total"]["won_back_sm_hours"] > report["groups"][0]["sm_hours"]
    shown = yard("report", tmp_path / "history", "--by", "job", "--price", "1e9").stdout
    assert re.search(r"Cost\n.*\.\d\d\n", shown)


@pytest.mark.parametrize("flags", [("--lend",), ("--park-after", "never")])
def test_a_background_replica_is_refused_what_a_background_job_is(yard, workloads, flags):
    assert flags[0] in yard("run", "--workload", f"{workloads}:train", *flags, code=2).stderr


def test_a_replica_that_runs_is_not_planned_again_once_its_file_says_background(
    yard, start, tmp_path
):
    holding(yard, start, "--replica", "chat/0", *LENDERS[1])
    file = workloads_file(tmp_path, chat={"memory": "8G", "background": True, "command": ["true"]})
    assert yard.json("up", file, "--soft", "--dry-run")["replicas"] == []


def test_a_background_job_does_not_wait_for_the_job_that_it_is_part_of(yard):
    inner = ("gpuyard", "run", "--background", "--mem", "4G", "--wait", "true")
    done = yard.spawn("run", "--time", "30s", *inner)
    assert done.returncode == 1 and "no wait could end" in done.stderr
