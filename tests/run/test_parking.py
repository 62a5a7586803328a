"""Parking through `run`: the real library on a stand-in driver, and `sim job`."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from gpuyard.model.units import GIB, MIB
from tests.exporter.serving import scrape, serving
from tests.jobs import HOLD, holders, leases
from tests.nodes import node_file, sliced, workloads_file
from tests.run.keeping_jobs import (
    RESTING,
    await_state,
    holder_of,
    holding,
    resting,
    set_host_memory,
)
from tests.run.stand_in import NOTEBOOK, Notebook
from tests.servers import until

WHERE = ("printenv", "GPUYARD_DEVICE")


@pytest.mark.parametrize("flags", [(), ("--soft", "--mem", "8G"), ("--share", "--mem", "8G")])
def test_an_idle_job_is_parked_and_wakes_with_its_data(yard, notebook, flags):
    book = notebook("--park-after", "0.3s", *flags)
    folder = Path(book("os.environ['GPUYARD_JOB_FOLDER']"))
    for count in (2, 3, 4):
        assert "8 MiB return" in book.await_line("the job is parked")
        assert book("where()") == (0, 8)
        assert book("step()") == count
    assert book("cuda.stand_in_kernels_on_host()") == 0
    assert book.end()[0] == 0
    assert not holders(yard) and not folder.parent.exists()


def test_a_parked_job_s_gpu_serves_another_and_it_waits_first_in_line(yard, start, notebook):
    book = notebook("--park-after", "0.3s")
    await_state(yard, book.pid, "parked")
    other = holding(yard, start)
    later = start(yard.argv("run", "--wait", "--", *HOLD))
    until(lambda: leases(yard).queue)
    book.begin("step()")
    assert f"(pid {holder_of(yard, other.pid).pid})" in book.await_line("waits to wake")
    waiting = yard.json("queue")["waiting"]
    assert [(row["pid"], row["waking"]) for row in waiting] == [
        (book.pid, True),
        (later.pid, False),
    ]
    assert holder_of(yard, book.pid).state == "waking"
    other.stdin.close()
    assert book.result() == 2
    book.await_line("awake again")
    assert later.stdout.readline()  # once the notebook is parked again
    assert not holder_of(yard, book.pid).has_room


def test_ctrl_c_ends_the_wait_and_loses_nothing(yard, start, notebook):
    book = notebook("--park-after", "0.3s")
    await_state(yard, book.pid, "parked")
    other = holding(yard, start)
    book.begin("launch()")
    book.await_line("waits to wake")
    os.kill(book.pid, signal.SIGINT)
    assert book.result() == "interrupted"
    until(lambda: not leases(yard).queue and holder_of(yard, book.pid).state == "parked")
    other.stdin.close()
    assert book("step()") == 3


@pytest.mark.parametrize("waits", [False, True])
def test_a_cancelled_job_can_save_its_work_while_another_has_its_gpu(yard, start, notebook, waits):
    book = notebook("--park-after", "0.3s")
    await_state(yard, book.pid, "parked")
    holding(yard, start)
    if waits:
        book.begin("free_mib()")
        book.await_line("waits to wake")
    yard("queue", "cancel", book.pid)
    assert book.process.stdout.read() == "saved 2\n"


def test_two_idle_jobs_make_room_for_each_other_before_their_time(yard, notebook):
    books = [notebook("--park-after", "1h") for _ in range(2)]
    for count in range(2, 6):
        for book, other in (books, books[::-1]):
            assert book("step()") == count
            assert other("where()[0]") == 0
    assert "for another job" in books[0].await_line("is parked")


def test_two_working_jobs_take_turns(yard, notebook):
    first, second = (notebook("--park-after", "1h") for _ in range(2))
    first("step()")
    first.begin("[launch(0.1) + step() for _ in range(120)][-1]")
    until(lambda: holder_of(yard, first.pid).working)
    assert second("step()") == 2
    first.await_line("another job's turn")
    assert first.result() == 242


def test_the_longest_idle_is_parked_and_no_more(yard, start):
    flags = ("--soft", "--mem", "45G", "--park-after", "1h")
    jobs = [resting(yard, start, "40G", *flags) for _ in range(3)]
    new = yard.spawn("run", "--soft", "--mem", "45G", "--", *WHERE)
    assert new.returncode == 0 and "Making room" in new.stderr
    assert [holder_of(yard, job.pid).state for job in jobs] == ["parked", "running", "running"]


def test_a_new_job_never_displaces_one_that_works(yard, start):
    job = start(
        yard.argv(
            "run", "--park-after", "1h", "gpuyard", "sim", "job", "narrow", "--duration", "1h"
        )
    )
    assert any("job runs on" in line for line in job.stderr)
    assert "leased to" in yard("run", "--", *WHERE, code=1).stderr


def test_a_waiter_starts_once_the_job_ahead_falls_idle(yard, start, notebook):
    book = notebook("--park-after", "1h")
    book("launch(delay_s=3)")
    until(lambda: holder_of(yard, book.pid).working)
    assert yard.spawn("run", "--timeout", "9s", "--", *WHERE).stdout == "0\n"


def test_a_gpu_with_a_parked_job_is_taken_last(on, start, tmp_path):
    yard = on(node_file(tmp_path, "h100", "h100"))
    job = resting(yard, start, "40G", "--park-after", "0.3s")
    await_state(yard, job.pid, "parked")
    assert yard.spawn("run", "--", *WHERE).stdout == "1\n"
    assert yard.spawn("run", "--gpus", "2", "--", *WHERE).stdout == "0,1\n"
    assert (
        "parked jobs keep 512 MiB"
        in yard("run", "--device", "0", "--mem", "79.5G", "true", code=1).stderr
    )
    yard("queue", "cancel", job.pid)


def test_no_context_may_stay_where_it_would_keep_a_parked_job_from_waking(yard, start):
    job = resting(yard, start, "139.9G", "--park-after", "0.3s")
    await_state(yard, job.pid, "parked")
    assert "too little for" in yard("run", "--park-after", "1m", "true", code=1).stderr
    assert yard.spawn("run", "true").returncode == 0


@pytest.mark.parametrize("killed", [("keeper",), ("keeper", "deputy")])
def test_the_job_wakes_when_its_keepers_are_killed(yard, notebook, killed):
    book = notebook("--park-after", "0.3s")
    keeper = await_state(yard, book.pid, "parked").keeper
    folder = Path(book("os.environ['GPUYARD_JOB_FOLDER']"))
    deputy = int(Path(f"/proc/{keeper}/stat").read_text().rpartition(")")[2].split()[1])
    os.kill(keeper, signal.SIGKILL)
    until(lambda: any(one.keeper == deputy and not one.has_room for one in holders(yard)))
    if "deputy" in killed:
        os.kill(deputy, signal.SIGKILL)
    assert book("step(), where()[0]") == (2, 8)
    book.end()
    shutil.rmtree(folder.parent, ignore_errors=True)


def test_a_kill_in_mid_move_frees_the_lease_and_harms_no_other(yard, notebook):
    slow = notebook("--park-after", "1h", env=os.environ | {"STAND_IN_COPY_US": "3000000"})
    until(lambda: holder_of(yard, slow.pid).idle_since)
    new = subprocess.Popen(yard.argv("run", "--wait", "--", *WHERE), stdout=subprocess.PIPE)
    until(lambda: slow("where()[1]"))
    os.kill(slow.pid, signal.SIGKILL)
    assert new.communicate(timeout=60)[0] == b"0\n"
    until(lambda: not holders(yard))


def test_memory_that_a_stranger_has_taken_is_waited_for(yard, notebook, tmp_path):
    book = notebook("--park-after", "0.3s", env=os.environ | {"STAND_IN_FULL": str(tmp_path / "f")})
    await_state(yard, book.pid, "parked")
    (tmp_path / "f").touch()
    book.begin("step()")
    book.await_line("other processes have taken")
    (tmp_path / "f").unlink()
    assert book.result() == 2


def test_a_job_is_not_parked_into_memory_that_the_host_cannot_spare(yard, notebook):
    set_host_memory(yard, available_mib=15)
    book = notebook("--park-after", "0.3s")
    assert "needs 8 MiB, and the machine can spare 5 MiB" in book.await_line("stays on the GPU")
    assert book("where()") == (8, 0)
    yard("run", "true", code=1)


def test_a_process_without_the_library_keeps_the_job_on_its_gpu(yard, start):
    bare = ("env", "-u", "GPUYARD_JOB_FOLDER", *RESTING, "8G")
    job = start(yard.argv("run", "--park-after", "3s", "--", *bare))
    assert any("without gpuyard's library" in line for line in job.stderr)
    assert holder_of(yard, job.pid).has_room


def test_all_of_a_job_s_processes_are_parked_together(yard, start):
    worker = "gpuyard sim job narrow --mem 8G --duration 0.3 --idle-for"
    job = start(
        yard.argv("run", "--park-after", "1s", "sh", "-c", f"{worker} 8 & {worker} 9; wait")
    )
    until(lambda: holders(yard) and holder_of(yard, job.pid).host_bytes == 15 * GIB)
    assert holder_of(yard, job.pid).kept_bytes == GIB
    assert job.wait(timeout=60) == 0


@pytest.mark.parametrize(
    "flags", [("--gpus", "2"), ("--device", "0,1"), ("--create", "--mem", "5G")]
)
def test_what_cannot_be_parked_is_refused_at_the_start(on, flags):
    assert (
        "cannot be parked"
        in on("dgx-h100")("run", "--park-after", "1m", *flags, "true", code=2).stderr
    )


@pytest.mark.parametrize("flags", [("--park-after", "1m"), ("--lend",), ("--background",)])
def test_an_old_driver_is_refused_at_the_start(on, tmp_path, flags):
    yard = on(node_file(tmp_path, "a30", driver="550.144.03", cuda=12040))
    refused = yard.spawn("run", *flags, "--mem", "4G", "--", "touch", tmp_path / "ran")
    assert refused.returncode == 1 and "needs driver 555 or later" in refused.stderr
    assert f"Drop {flags[0]}." in refused.stderr and not (tmp_path / "ran").exists()


def test_without_a_compiler_a_wish_is_refused_and_the_policy_warns(yard, policy, no_library):
    env = os.environ | {"PATH": "/nowhere"}
    refused = yard.spawn("run", "--park-after", "1m", "/bin/true", env=env)
    assert refused.returncode == 1 and "no C compiler" in refused.stderr
    policy("limits: {idle: 1s}\non-idle: park")
    said = yard.spawn(
        "run", "/bin/sleep", "3", env=env | {"GPUYARD_POLICY": os.environ["GPUYARD_POLICY"]}
    )
    assert said.returncode == 0
    assert "no C compiler" in said.stderr and "has not used its GPU" in said.stderr


def test_the_policy_parks_an_idle_job_but_never_early(yard, policy, notebook):
    policy("limits: {idle: 5s}\non-idle: park")
    book = notebook()
    assert not holder_of(yard, book.pid).yields
    assert "after 5.0 s" in book.await_line("is parked")
    assert book("step()") == 2
    assert "warning" not in book.end()[1]


def test_a_job_that_opts_out_of_the_policy_s_parking_is_warned(yard, policy):
    policy("limits: {idle: 1s}\non-idle: park")
    said = yard.spawn("run", "--park-after", "never", "sh", "-c", "echo $LD_PRELOAD; sleep 3")
    assert said.stdout == "\n" and "has not used its GPU" in said.stderr


def test_a_parked_job_is_not_ended_for_idleness(yard, policy):
    policy("limits: {idle: 2s}\non-idle: end")
    assert yard.spawn("run", "--park-after", "0.5s", "sleep", "5").returncode == 0


def test_a_parked_job_counts_against_the_quota_only_when_it_wakes(on, start, policy, stand_in):
    policy("limits: {gpus: 1}")
    yard = on("dgx-h100")
    book = Notebook(start(yard.argv("run", "--park-after", "0.3s", "--", *NOTEBOOK)))
    pid, *_ = book("begin(), allocate(8)")
    await_state(yard, pid, "parked")
    other = holding(yard, start)
    book.begin("step()")
    book.await_line("your other jobs hold your quota")
    other.stdin.close()
    assert book.result() == 1


def test_the_displays_show_a_parked_job(yard, start):
    job = resting(yard, start, "8G", "--park-after", "0.3s")
    await_state(yard, job.pid, "parked")
    (row,) = yard.json("queue")["holders"]
    assert (row["state"], row["host_bytes"], row["kept_bytes"]) == ("parked", 7680 * MIB, 512 * MIB)
    assert "all (parked)" in yard("queue").stdout
    assert "parked with 7.5 GiB on the host" in yard("status").stdout
    assert yard.json("status")["gpus"][0]["leases"][0]["state"] == "parked"


def test_a_parked_context_blocks_a_mig_change_and_the_refusal_says_so(on, start, tmp_path):
    yard = on(node_file(tmp_path, sliced("h100", "3g@4")))
    job = resting(yard, start, "8G", "--park-after", "0.3s")
    await_state(yard, job.pid, "parked")
    refusal = yard("mig", "destroy", "0:0", "--yes", code=None)
    assert refusal.exit_code and "parked, but its CUDA context stays" in refusal.stderr
    yard("queue", "cancel", job.pid)


def test_a_job_whose_memory_cannot_move_keeps_its_lease(yard, notebook):
    book = notebook("--park-after", "2s")
    book("allocate(2048, 'cuMemAllocAsync')")
    assert "2.0 GiB is in small blocks, from cudaMallocAsync" in book.await_line("stays on the GPU")
    assert holder_of(yard, book.pid).has_room


def test_a_stopped_job_does_not_take_its_room_until_it_goes_on(yard, start, notebook):
    book = notebook("--park-after", "0.3s")
    await_state(yard, book.pid, "parked")
    other = holding(yard, start)
    book.begin("step()")
    book.await_line("waits to wake")
    os.kill(book.pid, signal.SIGSTOP)
    until(lambda: not leases(yard).queue)
    other.stdin.close()
    assert yard.spawn("run", "--timeout", "30s", "true").returncode == 0
    os.kill(book.pid, signal.SIGCONT)
    assert book.result() == 2


def test_a_stopped_process_holds_up_none_of_its_job_s_new_ones(yard):
    work = "gpuyard sim job narrow --duration"
    script = f"{work} 1h & sleep 3; kill -STOP $!; {work} 0.1 && {work} 0.1; kill -9 $!"
    assert yard.spawn("run", "--park-after", "1h", "sh", "-c", script).stderr.count("runs on") == 3


def test_a_cancelled_job_can_save_its_work_while_a_stranger_has_its_memory(
    yard, notebook, tmp_path
):
    book = notebook("--park-after", "0.3s", env=os.environ | {"STAND_IN_FULL": str(tmp_path / "f")})
    await_state(yard, book.pid, "parked")
    (tmp_path / "f").touch()
    yard("queue", "cancel", book.pid)
    assert book.process.stdout.read() == "saved 2\n"


def test_work_that_only_the_driver_sees_is_not_idleness(yard, policy):
    """The job rests as far as its agent knows, while its load stays on the device."""
    policy("limits: {idle: 6s}\non-idle: park")
    unseen = "from gpuyard.sim.agent import Agent\nuse = Agent.use_gpu\n"
    unseen += "Agent.use_gpu = lambda *a: (use(*a), a[0].rest()) if not a[0]._memory else None\n"
    unseen += "from gpuyard.cli.main import main\nmain('sim job narrow --duration 8'.split())"
    done = yard.spawn("run", sys.executable, "-c", unseen)
    assert done.returncode == 0 and "gpuyard:" not in done.stderr


def test_parked_time_is_exported_and_not_billed(yard, start, tmp_path):
    job = resting(yard, start, "8G", "--park-after", "0.3s")
    parked = await_state(yard, job.pid, "parked")
    with serving(yard, "--record", tmp_path / "history") as (url, _):
        (given_back,) = until(lambda: scrape(url, "gpuyard_lease_parked_gpus"))
        assert (given_back.labels["lease"], given_back.value) == (parked.job, 1)
        assert scrape(url, "gpuyard_lease_gpus")[0].value == 0
        assert scrape(url, "gpuyard_lease_parked_bytes")[0].value == 7680 * MIB
        assert scrape(url, "DCGM_FI_DEV_FB_USED")[0].labels["lease"] == "parked"
        holding(yard, start)
        until(lambda: len(scrape(url, "gpuyard_lease_gpus")) == 2)
        time.sleep(1)
    report = yard.json("report", tmp_path / "history", "--price", 2)
    jobs = {one["id"]: one for one in report["jobs"]}
    own, (other,) = jobs.pop(parked.job), jobs.values()
    assert (own["gpu_hours"], own["cost"], other["parked_gpu_hours"]) == (0, 0, 0)
    assert own["parked_gpu_hours"] == pytest.approx(report["hours"], abs=2e-6)
    assert 0 < other["gpu_hours"] == report["total"]["gpu_hours"]
    assert "Parking gave back" in yard("report", tmp_path / "history").stdout


def test_a_wish_beyond_the_policy_s_limit_is_cut_to_it_and_saves_the_job(yard, policy):
    policy("limits: {idle: 2s}\non-idle: end")
    done = yard.spawn("run", "--park-after", "1h", "sleep", "5")
    assert done.returncode == 0 and "idle for 2.0 s (the policy's limit)" in done.stderr


def test_a_policy_that_parks_must_say_when(yard, policy):
    policy("on-idle: park")
    assert "line 2: park needs a time" in yard("run", "true", code=2).stderr


@pytest.mark.parametrize(("given", "parks"), [("never", ""), ("5m", "1"), (None, "1")])
def test_a_workload_says_whether_it_is_parked(yard, policy, tmp_path, given, parks):
    policy("limits: {idle: 1h}\non-idle: park")
    keys = {"memory": "8G", "command": ["printenv", "GPUYARD_PARKS"]}
    file = workloads_file(tmp_path, a=keys | ({"park-after": given} if given else {}))
    assert yard.spawn("run", "--soft", "--workload", f"{file}:a").stdout == f"{parks}\n"
    yard("fit", file, "--soft", "--emit", "systemd", "-o", tmp_path / "units")
    units = "".join(path.read_text() for path in (tmp_path / "units").glob("*.service"))
    assert re.findall(r"--park-after\W+(\w+)", units) == {"5m": ["300s"], "never": ["never"]}.get(
        given, []
    )


def test_a_notebook_s_cell_is_told_that_it_waits(yard, start, stand_in):
    """As ipykernel does, the job has put a pipe of its own in the place of its stderr."""
    argv = yard.argv("run", "--park-after", "0.3s", "--", *NOTEBOOK, "ipykernel")
    book = Notebook(start(argv))
    pid, _, _ = book("begin(), allocate(8), os.dup2((cell := os.pipe())[1], 2)")
    await_state(yard, pid, "parked")
    other = holding(yard, start)
    book.begin("step(), os.read(cell[0], 30)")
    book.await_line("waits to wake")
    other.stdin.close()
    assert book.result() == (1, b"gpuyard: the job waits to wake")
