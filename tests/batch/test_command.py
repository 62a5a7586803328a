"""`gpuyard batch` on simulated nodes."""

import json
import os
import pty
import shlex
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from gpuyard.model.units import GIB, MIB
from tests.disks import fill, in_folder, small_disk
from tests.jobs import HOLD, holders, leases, on_the_gpus
from tests.nodes import node_file, sliced
from tests.run.stand_in import NOTEBOOK, build_driver
from tests.servers import until

STORED = Path(__file__).parents[1] / "stored" / "batch-record.jsonl"
CAPS = (
    'echo "caps ${CUDA_MPS_ACTIVE_THREAD_PERCENTAGE:-all} ${CUDA_MPS_PINNED_DEVICE_MEM_LIMIT:-all}"'
)


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def yard(on):
    return on("h100")


def job(kind, seconds, gib=2, more=""):
    return f"gpuyard sim job {kind} --duration {seconds}s --mem {gib}G {more}".strip()


def gated(name):
    """It runs until there is a file `go`."""
    return f"echo $$ >> started{name}; until [ -e go ]; do sleep 0.05; done"


def argv(yard, lines, *flags):
    Path("sweep.txt").write_text("\n".join(lines))
    return yard.argv("batch", "sweep.txt", "--json", *flags)


def batch(yard, lines, *flags, code=0):
    done = subprocess.run(argv(yard, lines, *flags), capture_output=True, text=True, timeout=240)
    assert done.returncode == code, done.stderr
    assert not holders(yard)
    return json.loads(done.stdout)["runs"], done.stderr


def finish(process, code=0):
    out, said = process.communicate(timeout=240)
    assert process.returncode == code, said
    return json.loads(out)["runs"], said


def recorded():
    lines = Path("sweep.runs/record.jsonl").read_text().splitlines()[1:]
    return sorted((run["line"], run["exit_code"]) for run in map(json.loads, lines))


def caps(run):
    return Path(run["log"]).read_text().split()[1:3]


def test_small_runs_share_a_gpu_with_overlapping_shares_and_the_last_has_none(yard):
    runs, said = batch(yard, [f"{CAPS}; {job('narrow', 5)}"] * 4)
    assert [caps(run)[0] for run in runs] == ["all", "50", "50", "all"]
    assert caps(runs[0])[1] == "all"
    assert "runs at once" in said and "uses 19% of the SMs" in said
    assert said.index("is started again with more room") < said.index("Running on")
    assert recorded() == [(line, 0) for line in (1, 2, 3, 4)]
    assert not on_the_gpus(yard)


def test_a_run_that_fills_the_gpu_runs_alone_and_uncapped(yard):
    alone = f"{CAPS}; mkdir alone && {job('compute-bound', 2.5)} && rmdir alone"
    runs, said = batch(yard, [alone] * 3)
    assert [caps(run) for run in runs] == [["all", "all"]] * 3
    assert "one run at a time" in said and "fills the GPU" in said


def test_runs_that_reserve_most_of_the_memory_share_too(yard):
    runs, said = batch(yard, [job("narrow", 4, more="--pool")] * 8, "--gpus", 1)
    assert {run["starts"] for run in runs} == {1}
    assert "runs at once" in said


def test_runs_of_1_to_60_gib_each_succeed_once_within_the_gpus_memory(yard, start):
    sizes = [1, 2, 60, 3, 25, 1, 45, 8, 1, 60, 14, 2]
    lines = [
        f"{job('narrow', 3 if n == 0 else 1, gib)} && echo >> done{n}"
        for n, gib in enumerate(sizes)
    ]
    process, most = start(argv(yard, lines)), 0
    while process.poll() is None:
        most = max(most, sum(one.memory_bytes or 0 for one in on_the_gpus(yard)))
        time.sleep(0.2)
    runs, _ = finish(process)
    assert recorded() == [(line, 0) for line in range(1, len(sizes) + 1)]
    assert {Path(f"done{n}").read_text() for n in range(len(sizes))} == {"\n"}
    assert 60 * GIB <= most < 80 * GIB
    assert max(run["starts"] for run in runs) > 1


def test_a_first_run_that_grows_late_takes_nothing_from_those_that_joined_it(yard):
    grows = f"{job('narrow', 4)} && {job('narrow', 0.2, 70)}"
    runs, said = batch(yard, [grows, job("narrow", 5, 20)])
    assert [run["starts"] for run in runs] == [2, 1]
    assert "Line 1 ran out of memory" in said


@pytest.mark.parametrize("hides", ["| tee copy", "; echo finished", f"; {job('narrow', 0.1)}"])
def test_a_lack_of_memory_that_the_line_hides_is_no_success(yard, hides):
    runs, _ = batch(yard, [f"{job('narrow', 0.1, 50)} 2>&1 {hides}", "true"], "--jobs", 2)
    assert runs[0]["starts"] == 2
    assert "job runs on" in Path(runs[0]["log"]).read_text()


def test_a_hidden_lack_of_memory_on_the_whole_gpu_is_warned_of(yard):
    runs, said = batch(yard, [f"{job('narrow', 0.1, 100)}; echo finished", "true"], "--jobs", 2)
    assert runs[0]["starts"] == 2
    assert "warning: line 1 exited with 0, but ran out of memory" in said


def test_the_lines_after_a_wait_start_once_all_before_it_have_ended(on):
    trains = [f"{job('narrow', 1, gib)} && echo >> trained &" for gib in (2, 50, 2)]
    lines = [*trains, "wait", "wc -l < trained", "wc -l < trained", "wait"]
    runs, said = batch(on("h100"), lines, "--jobs", 4)
    assert [Path(run["log"]).read_text() for run in runs[3:]] == ["3\n", "3\n"]
    assert runs[1]["starts"] == 2 and "`wait`" in said


def test_a_failure_holds_back_another_program_after_a_wait_but_not_more_of_the_same(yard):
    lines = ["test 1 = 1 -a -e mended", "wait", "test 2 = 2", "wait", "ls mended"]
    runs, said = batch(yard, lines, code=1)
    assert [run["exit_code"] for run in runs] == [1, 0, None]
    assert "line 5 and the rest did not start" in said
    Path("mended").touch()
    runs, _ = batch(yard, lines, "--resume")
    assert [(run["exit_code"], run["skipped"]) for run in runs] == [
        (0, False),
        (0, True),
        (0, False),
    ]


def test_report_does_not_take_the_record_for_a_damaged_recording(yard):
    assert "is a batch's record" in yard("report", STORED, code=2).stderr


def test_other_failures_are_shown_and_never_repeated(yard):
    lines = ["echo >> tried; seq 9; exit 3", "false | tee x", "false & # last", "kill -SEGV $$"]
    lines += [job("narrow", 1, 100), "yes | head -1"]
    Path("sweep.txt").write_text("\n".join(lines))
    done = yard.spawn("batch", "sweep.txt", "--jobs", 1)
    assert done.returncode == 1
    assert recorded() == [(1, 3), (2, 1), (3, 1), (4, 139), (5, 2), (6, 0)]
    assert Path("tried").read_text() == "\n"
    assert "  | 5\n  | 6\n  | 7\n  | 8\n  | 9\n  sweep.runs/0001.log" in done.stdout
    assert "(SIGSEGV)" in done.stdout and "1 of 6 runs succeeded, 5 failed" in done.stdout


def test_after_a_fault_all_that_met_it_start_again_alone(yard):
    fault = "echo 'CUDA error: an illegal memory access was encountered'; exit 1"
    victim = f"if mkdir once; then sleep 1; {fault}; fi; {CAPS}"
    runs, _ = batch(yard, [f"sleep 0.5; {fault}", victim], "--jobs", 2, code=1)
    assert [(run["exit_code"], run["starts"]) for run in runs] == [(1, 2), (0, 2)]
    assert Path(runs[1]["log"]).read_text().endswith("caps all all\n")


def test_a_gpu_that_fails_gets_no_more_runs(on, tmp_path):
    yard = on(node_file(tmp_path, "h100", "h100"))
    line = "[ $GPUYARD_DEVICE = 0 ] || { gpuyard sim xid 1 79; exit 1; }; sleep 0.5"
    runs, said = batch(yard, [line] * 6)
    assert {run["device"] for run in runs} == {"0"}
    assert "device 1 gets no more runs" in said


def test_runs_are_spread_over_the_gpus_within_the_quota(on, policy):
    policy("limits: {gpus: 3}")
    runs, _ = batch(on("dgx-h100"), [f"{CAPS}; sleep 1"] * 3, "--jobs", 8)
    assert sorted(run["device"] for run in runs) == ["0", "1", "2"]
    assert {caps(run)[0] for run in runs} == {"all"}


def test_a_gpu_that_is_too_small_is_left_to_others(on, tmp_path):
    runs, _ = batch(on(node_file(tmp_path, "t4", "h200")), [job("narrow", 1, 20)] * 5)
    assert {run["device"] for run in runs} == {"1"}
    assert sum(run["starts"] for run in runs) == 6


def test_with_no_whole_gpu_free_it_takes_the_largest_slice_that_the_quota_allows(
    on, tmp_path, policy
):
    yard = on(node_file(tmp_path, sliced("a100-80gb", "2g@0", "1g@2", "3g@4"), "a100-80gb"))
    yard("sim", "load", "1", "narrow")
    name = "gpuyard mig list | grep -F $CUDA_VISIBLE_DEVICES"
    assert "3g." in Path(batch(yard, [name], "-o", "a")[0][0]["log"]).read_text()
    policy("limits: {gpus: 0.3}")
    assert "2g." in Path(batch(yard, [name], "-o", "b")[0][0]["log"]).read_text()


def test_without_mps_it_says_so_and_runs_take_turns(on, tmp_path, monkeypatch):
    monkeypatch.setattr("gpuyard.host.mps.CONTROL", "no-such-control")
    Path("sweep.txt").write_text(f"{job('starved', 3)}\n" * 3)
    said = on("h100")("batch", "sweep.txt").stderr
    assert "is not on the PATH. Without MPS, runs on one GPU only take turns." in said
    assert "runs at once" in said and "% of the SMs" not in said


def test_a_record_is_not_overwritten_and_resume_follows_an_edit(yard):
    batch(yard, ["echo >> a", "echo >> a", "false", "echo >> b"], code=1)
    before = Path("sweep.runs/record.jsonl").read_text()
    assert "Add --resume" in yard("batch", "sweep.txt", code=2).stderr
    assert Path("sweep.runs/record.jsonl").read_text() == before
    runs, _ = batch(yard, ["echo new", "echo >> b", *["echo >> a"] * 3], "--resume")
    assert [run["skipped"] for run in runs] == [False, True, True, True, False]
    assert (Path("a").read_text(), Path("b").read_text()) == ("\n" * 3, "\n")
    assert Path(runs[0]["log"]).name == "0001.2.log"
    assert Path("sweep.runs").stat().st_mode & 0o077 == 0


def test_a_stored_record_opens_even_with_its_last_line_cut(yard):
    Path("sweep.runs").mkdir()
    Path("sweep.runs/record.jsonl").write_text(STORED.read_text() + '{"line":9,"comm')
    runs, _ = batch(yard, ["echo one", "exit 3 # two"], "--resume", code=1)
    assert [(run["skipped"], run["seconds"] == 1.5) for run in runs] == [
        (True, True),
        (False, False),
    ]
    assert recorded() == [(1, 0), (2, 3), (2, 3)]


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"version":1', '"version":2', "Upgrade gpuyard"),
        ('"exit_code":0', '"exit_code":', "line 2 of"),
        ('"simulated":true', '"simulated":false', "on a real node"),
    ],
)
def test_a_record_that_cannot_be_resumed_is_left_as_it_is(yard, old, new, words):
    Path("sweep.runs").mkdir()
    Path("sweep.runs/record.jsonl").write_text(text := STORED.read_text().replace(old, new))
    Path("sweep.txt").write_text("true")
    assert words in yard("batch", "sweep.txt", "--resume", code=2).stderr
    assert Path("sweep.runs/record.jsonl").read_text() == text


@pytest.mark.parametrize("how", ["ctrl-c", "kill", "cancel"])
def test_runs_that_are_cut_short_may_save_and_are_resumed(yard, start, how):
    lines = ["echo >> once", f"trap 'sleep 1; echo >> saved; exit 0' TERM; {gated('')}", "true"]
    process = start(argv(yard, lines, "--jobs", 1))
    until(Path("started").exists)
    assert "another batch is using" in yard("batch", "sweep.txt", "--resume", code=1).stderr
    if how == "cancel":
        assert "batch sweep.txt" in yard.json("queue")["holders"][0]["command"]
        yard("queue", "cancel", process.pid)
    else:
        process.send_signal(signal.SIGINT if how == "ctrl-c" else signal.SIGKILL)
    assert process.wait(60) == {"ctrl-c": -2, "kill": -9, "cancel": 1}[how]
    assert recorded() == [(1, 0)]
    batch(yard, [lines[0], "test -e saved", "true"], "--resume")
    assert Path("once").read_text() == "\n"


def test_a_job_that_waits_gets_the_gpu_between_runs(yard, start):
    process = start(argv(yard, [gated(""), "echo batch >> order"], "--jobs", 1))
    until(Path("started").exists)
    other = start(yard.argv("run", "--wait", "--", "sh", "-c", "echo other >> order"))
    until(lambda: leases(yard).queue)
    Path("go").touch()
    _, said = finish(process)
    assert (other.wait(), Path("order").read_text().split()) == (0, ["other", "batch"])
    assert "once its runs have ended" in said


def test_with_no_gpu_free_it_waits(yard, start):
    holder = start(yard.argv("run", "--", *HOLD))
    holder.stdout.readline()
    process = start(argv(yard, ["true"]))
    until(lambda: leases(yard).queue)
    holder.stdin.close()
    assert "Waiting, since" in finish(process)[1]


def test_a_background_batch_needs_no_quota_and_gives_way(yard, start, policy):
    policy("limits: {gpus: 0}")
    Path("sweep.txt").write_text("true")
    assert "Add --background" in yard("batch", "sweep.txt", code=2).stderr
    assert not Path("sweep.runs").exists()
    process = start(argv(yard, [job("starved", 3)] * 4, "--background"))
    until(lambda: any(one.background and one.pids for one in holders(yard)))
    policy("limits: {gpus: 1}")
    other = start(yard.argv("run", "--", *HOLD))
    assert other.stdout.readline()
    assert [one.state for one in holders(yard) if one.background] in (["parked"], ["waking"])
    other.stdin.close()
    runs, said = finish(process)
    assert {run["starts"] for run in runs} == {1}
    assert "in the background" in said


def test_a_time_limit_fails_only_the_run_that_passes_it_by_itself(yard, policy):
    policy("limits: {time: 4s}")
    # The second outlasts only a lease that the first has used, and is then slow to end.
    second = "if [ $PPID = $(cat runner) ]; then trap 'sleep 2' TERM; sleep 60; fi"
    lines = ["echo $PPID > runner; sleep 0.5", second, "sleep 60"]
    runs, _ = batch(yard, lines, "--jobs", 1, code=1)
    assert [run["exit_code"] for run in runs] == [0, 0, 124]
    assert "policy's time limit" in Path(runs[2]["log"]).read_text()


def test_a_run_that_had_a_lease_from_its_start_is_not_repeated_for_the_limit(yard, policy):
    policy("limits: {time: 1s}")  # of which starting takes a good part
    runs, _ = batch(yard, ["sleep 60", "sleep 61"], code=1)
    assert [(run["exit_code"], run["starts"]) for run in runs] == [(124, 1)] * 2


def test_a_run_lasts_until_what_it_has_left_behind_ends(yard):
    batch(yard, ["(sleep 1; touch late) & true", "test -e late"], "--jobs", 1)


def test_waiting_lines_cost_no_processes_and_little_memory(yard, start):
    lines = [gated("")] * 3 + [f"true {n}" for n in range(10_000)]
    process = start(argv(yard, lines, "--jobs", 3))
    until(lambda: Path("started").exists() and len(Path("started").read_text().split()) == 3)
    own = []
    for child in psutil.Process(process.pid).children(True):
        with suppress(psutil.NoSuchProcess):  # a waiting line's `sleep`
            own += [child] if "python" in child.name() else []
    assert len(own) == 3  # the deputy, the keeper and the runner
    assert (
        sum(one.memory_full_info().pss for one in [psutil.Process(process.pid), *own]) < 150 * MIB
    )
    process.terminate()
    finish(process, 128 + signal.SIGTERM)


def test_a_full_disk_starts_no_more_runs_and_lets_the_rest_end(yard, start, tmp_path):
    with small_disk(tmp_path) as disk:
        long = f"echo {'x' * 5000}"  # whose line needs another block of the record
        (disk / "sweep.txt").write_text(f"{gated('')}; : {long}\ntouch {tmp_path}/ran\n")
        process = start(in_folder(disk, yard.argv("batch", "sweep.txt", "--json", "--jobs", 1)))
        until((disk / "started").exists)
        fill(disk)
        (disk / "go").touch()
        runs, said = finish(process, 1)
    assert [run["exit_code"] for run in runs] == [0, None]
    assert "No space left" in said and "Traceback" not in said


def test_on_a_terminal_it_shows_the_time_left(yard):
    ours, theirs = pty.openpty()
    command = argv(yard, ["sleep 1"] * 3, "--jobs", 1)
    subprocess.run(command, stdout=subprocess.DEVNULL, stderr=theirs, check=True, timeout=120)
    os.close(theirs)
    shown = os.read(ours, 1 << 16).decode()
    os.close(ours)
    assert "0 of 3 ended, 1 running, time left unknown" in shown and " s left" in shown


def test_the_real_library_counts_a_run_and_holds_it_to_a_lowered_cap(yard, need, monkeypatch):
    build_driver(need("cc"), Path.cwd())
    monkeypatch.setenv("LD_LIBRARY_PATH", str(Path.cwd()))
    works = "[(step(), time.sleep(0.01)) for _ in range(500)] and 0"
    cells = ["begin()", "allocate(8)", works, "allocate(60_000) and os._exit(1)"]
    Path("first").write_text("\n".join(cells))
    Path("later").write_text("\n".join(cells[:3]))
    lines = [f"{shlex.join(NOTEBOOK)} < {name}" for name in ("first", "later")]
    runs, said = batch(yard, lines)
    assert "Line 1 ran out of memory" in said
    assert "MiB more of GPU memory are refused" in Path("sweep.runs/0001.log").read_text()
    assert [run["starts"] for run in runs] == [2, 1]


def test_the_real_library_forgets_only_a_refusal_that_its_process_got_over(yard, need, monkeypatch):
    build_driver(need("cc"), Path.cwd())
    monkeypatch.setenv("LD_LIBRARY_PATH", str(Path.cwd()))
    Path("dies").write_text("begin()\nallocate(60_000) and os._exit(1)")
    Path("copes").write_text("begin()\nallocate(8)\nallocate(60_000)\nstep()")
    dies, copes = (f"{shlex.join(NOTEBOOK)} < {name}" for name in ("dies", "copes"))
    runs, _ = batch(yard, [f"{dies}; {copes}", copes], "--jobs", 2)
    assert [run["starts"] for run in runs] == [2, 1]
