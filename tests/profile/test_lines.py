"""`profile --lines`, with the real tracer and the real py-spy on a stand-in for CUDA and CUPTI."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace

import gpuyard
from gpuyard.profile.comparison import compare
from tests.nodes import node_file
from tests.profile.stand_in import JOB, build_driver, line_of

STORED = Path(__file__).parents[1] / "stored" / "recording-lines.jsonl"
BUSY_NEIGHBOUR = dict.fromkeys(
    ("gpu_util", "gr_active", "sm_active", "tensor_active", "other_processes"), 1
)


@pytest.fixture(scope="session")
def driver_folder(need, tmp_path_factory):
    build_driver(need("cc"), folder := tmp_path_factory.mktemp("cupti"))
    return folder


@pytest.fixture
def yard(on, tmp_path, driver_folder, monkeypatch):
    """A GPU with no counters at all, not even GPU-Util."""
    yard = on(node_file(tmp_path, "a100-40gb", faults={"nvmlDeviceGetUtilizationRates": 3}))
    uuid = yard.json("status")["gpus"][0]["uuid"]
    monkeypatch.setenv("STAND_IN_UUID", uuid[4:].replace("-", ""))
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{driver_folder}:{os.getenv('LD_LIBRARY_PATH', '')}")
    return yard


def traced(yard, kind, *flags, launcher=()):
    done = yard.spawn(
        "profile", "--lines", "--json", *flags, "--", *launcher, sys.executable, JOB, kind
    )
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    return report, report["devices"][0], json.loads(done.stderr.splitlines()[-1])


def stall_at(device, marker):
    at = (one for one in device["stalls"] if one["line"] == line_of(marker))
    return next(at, {"idle_share": 0})


@pytest.mark.parametrize(
    ("kind", "launcher"), [("stalled", ()), ("with_a_fork", ("sh", "-c", '"$@"; exit $?', "sh"))]
)
def test_each_stall_has_its_share_and_lines_beside_the_gpus_work_have_none(yard, kind, launcher):
    _, device, timers = traced(yard, kind, launcher=launcher)
    metric, wait = stall_at(device, "metric"), stall_at(device, "wait")
    assert metric["idle_share"] == pytest.approx(timers["metric"], abs=0.1)
    assert wait["idle_share"] == pytest.approx(timers["wait"], abs=0.1)
    assert stall_at(device, "overlapped")["idle_share"] < 0.05
    assert (metric["file"], metric["function"], metric["cause"]) == (str(JOB), "stalled", "cpu")
    assert (wait["cause"], wait["source"]) == ("waiting", "time.sleep(0.01)  # wait")
    assert f"train.py:{device['stalls'][0]['line']}" in device["lead"]


def test_a_copy_is_told_from_work_on_the_cpu(yard):
    _, device, _ = traced(yard, "copying")
    assert (device["verdict"], device["stalls"][0]) == ("transfer-bound", stall_at(device, "copy"))
    assert device["stalls"][0]["cause"] == "copy"


def test_a_narrow_job_gets_its_kernels_and_a_verdict_without_counters(yard):
    _, device, _ = traced(yard, "narrow")
    assert (device["verdict"], device["sm_active"]) == ("narrow", None)
    kernels = [(one["name"], one["blocks"], one["time_share"]) for one in device["kernels"]]
    shares = pytest.approx(0.75, abs=0.03), pytest.approx(0.25, abs=0.03)
    assert kernels == [("narrow(float*)", 12, shares[0]), ("wide(float*)", 132, shares[1])]


def test_work_that_was_launched_before_a_window_is_not_taken_for_idleness(yard):
    _, device, _ = traced(yard, "queued")
    assert device["has_lines"]
    assert sum(stall["idle_share"] for stall in device["stalls"]) < 0.03


def test_a_job_that_launches_often_is_traced_only_in_windows(yard):
    _, device, figures = traced(yard, "launching")
    assert 0 < figures["traced"] < 300 * figures["steps"] / 2
    assert stall_at(device, "launch")["idle_share"] > 0.1
    assert stall_at(device, "rare")["idle_share"] == pytest.approx(figures["rare"], abs=0.1)


def test_tracing_is_switched_between_calls_though_threads_overlap(yard):
    _, device, _ = traced(yard, "overlapping")
    assert device["seconds"] > 1 and [one["name"] for one in device["kernels"]] == ["wide(float*)"]


def test_a_call_that_does_not_end_neither_crashes_nor_stops_the_other_threads(yard):
    _, device, held = traced(yard, "stuck")
    assert held < 0.5
    assert stall_at(device, "metric")["idle_share"] > 0.02


def test_a_long_first_call_counts_in_the_shares_and_the_kernels(yard):
    _, device, share = traced(yard, "one_long_call")
    assert stall_at(device, "after")["idle_share"] == pytest.approx(share, abs=0.1)
    assert device["kernels"][0]["name"] == "wide(float*)"


def test_a_job_exits_though_a_thread_is_still_in_a_call(yard):
    assert traced(yard, "left_in_a_call")[2] is None


@pytest.mark.parametrize(("version", "may_pause"), [(26, False), (130000, False), (130001, True)])
def test_a_cupti_that_can_deadlock_there_is_not_paused(yard, monkeypatch, version, may_pause):
    monkeypatch.setenv("STAND_IN_VERSION", str(version))
    _, device, pauses = traced(yard, "paused")
    assert bool(pauses) == may_pause
    assert stall_at(device, "rest")["idle_share"] > 0.2


def test_start_up_and_what_follows_the_last_kernel_are_left_out_and_named(yard):
    report, device, _ = traced(yard, "between_other_work")
    assert device["seconds"] == pytest.approx(2, abs=1)
    assert 1 < device["startup_s"] < report["wall_s"] - 4.5
    assert "with no work on the GPU, are left out" in device["notes"][-1]
    assert device["phases"][1]["start_s"] == pytest.approx(device["startup_s"], abs=0.3)
    assert device["phases"][1]["verdict"] == device["verdict"]


@pytest.mark.parametrize("end", ["--duration", "SIGTERM", "Ctrl-C"])
def test_a_job_that_is_stopped_is_traced_to_its_end(yard, start, terminal, tmp_path, end):
    (file := tmp_path / "run.jsonl").write_bytes(STORED.read_bytes())
    flags, (keyboard, tty) = (end, "4.5s") if end == "--duration" else (), terminal
    argv = yard.argv("profile", "--lines", "-o", file, *flags, sys.executable, JOB, "until_stopped")
    run = start(["setsid", "--ctty", *argv], stdin=tty)
    if not flags:
        run.stdout.readline()
        run.send_signal(signal.SIGTERM) if end == "SIGTERM" else os.write(keyboard, b"\x03")
    run.wait(60)
    (kept,) = [file] if flags else tmp_path.glob("run.partial-*.jsonl")
    (device,) = yard.json("report", kept)["devices"]
    assert device["seconds"] > 1.5 and stall_at(device, "metric")["idle_share"] > 0.1


def test_what_a_killed_job_takes_with_it_is_neither_idle_nor_blamed_on_its_lines(yard, tmp_path):
    file = tmp_path / "run.jsonl"
    done = yard.spawn("profile", "--lines", "-o", file, sys.executable, JOB, "killed")
    shown = " ".join(done.stdout.split())
    assert "unknown, over" in shown and "Too little of the job was traced" in shown
    assert "They were not traced" in shown and "no work" not in shown and "--lines" not in shown
    traces = [one for one in map(json.loads, file.read_text().splitlines()) if "lines" in one]
    assert sum(one["seconds"] for one in traces if "traced_s" not in one) < 1


def test_the_work_of_a_process_that_is_killed_is_not_taken_for_idleness(yard, tmp_path):
    _, device, _ = traced(yard, "beside_a_killed_one", "-o", file := tmp_path / "run.jsonl")
    traces = [one for one in map(json.loads, file.read_text().splitlines()) if "idle_s" in one]
    assert sum(one["idle_s"] for one in traces) < 2 < device["seconds"]


def test_a_job_that_changes_has_a_phase_for_each_part(yard):
    _, device, _ = traced(yard, "changing")
    first, second = (one for one in device["phases"] if one["end_s"] - one["start_s"] > 2)
    assert (first["verdict"], second["verdict"]) == ("narrow", "starved")
    assert (first["traced_busy"], second["traced_busy"]) == pytest.approx((1, 0.21), abs=0.12)


def test_a_job_that_closes_all_descriptors_gets_nothing_of_the_tracers_in_its_own(yard):
    assert traced(yard, "closing_all")[2] == 0


def test_no_stall_is_named_beside_a_process_that_is_not_traced(yard):
    report, device, _ = traced(yard, "beside_an_untraced_one")
    assert (device["stalls"], "REFUSED" in report["notes"][0]) == ([], True)


def test_a_job_that_replaces_itself_is_traced_on(yard):
    report, device, _ = traced(yard, "after_an_exec")
    assert stall_at(device, "metric")["idle_share"] > 0.1
    assert not any("tracer" in note for note in report["notes"])


@pytest.mark.parametrize("kind", ["in_a_thread", "in_a_thread_for_a_while", "polled"])
def test_a_main_thread_that_only_waits_is_passed_over(yard, kind):
    _, device, _ = traced(yard, kind)
    assert stall_at(device, "metric")["idle_share"] > 0.1


def test_a_job_that_uses_cupti_itself_gets_all_of_its_records(yard):
    report, device, records = traced(yard, "own_profiler")
    assert records == 5
    assert "uses CUPTI itself" in report["notes"][0]
    assert stall_at(device, "metric")["idle_share"] > 0.1


def test_a_profiler_that_is_linked_to_cupti_is_seen_and_a_c_program_gets_its_kernels(
    yard, need, driver_folder, tmp_path
):
    (tmp_path / "job.c").write_text(
        "int cuInit(), cuptiActivityEnable(); void stand_in_launch(), stand_in_synchronize();\n"
        "int main() { cuInit(0); for (int i = 0; i < 150; i++) stand_in_launch(10000, 4), "
        "stand_in_synchronize(); return cuptiActivityEnable(10); }"
    )
    build = [need("cc"), "job.c", "-o", "job", driver_folder / "libcuda.so.1"]
    subprocess.run(build, cwd=tmp_path, check=True)
    done = yard.spawn("profile", "--lines", "--", tmp_path / "job")
    shown = " ".join(done.stdout.split())
    assert done.returncode == 0
    assert "100% 4 narrow(float*)" in shown and "uses CUPTI itself" in shown


def test_what_is_missing_is_said_and_the_job_runs_on(yard, monkeypatch):
    monkeypatch.setenv("STAND_IN_REFUSES", "1")
    report, device, timers = traced(yard, "stalled")
    assert timers and not device["has_lines"]
    assert "CUPTI said: REFUSED" in report["notes"][0] and "GPUYARD_CUPTI" in report["notes"][0]
    assert "Nothing was traced" in yard.spawn("profile", "--lines", "--", "true").stdout


def test_another_tracer_or_a_running_job_is_refused(yard, monkeypatch):
    assert "needs a COMMAND" in yard("profile", "--lines", "--pid", 1, code=2).stderr
    monkeypatch.setenv("CUDA_INJECTION64_PATH", "/other.so")
    assert "another tool" in yard("profile", "--lines", "--", "true", code=2).stderr


def test_the_library_of_a_soft_slice_still_works_beside_the_tracer(on):
    yard, pool = on("h100"), ("gpuyard", "sim", "job", "starved", "--pool", "--duration", "1s")
    inner = ("gpuyard", "profile", "--lines", "--json", "--", *pool)
    done = yard.spawn("run", "--soft", "--mem", "8G", "--", *inner)
    (device,) = json.loads(done.stdout)["devices"]
    assert (device["peak_memory_bytes"], bool(device["stalls"])) == (6 << 30, True)


def test_the_recording_keeps_the_result(yard, tmp_path):
    _, device, _ = traced(yard, "stalled", "-o", tmp_path / "run.jsonl")
    again = yard.json("report", tmp_path / "run.jsonl")["devices"][0]
    assert (again["stalls"], again["kernels"]) == (device["stalls"], device["kernels"])


NOTEBOOK = """
import json, sys, gpuyard, train
with gpuyard.open_node(sys.argv[1]) as node:
    for path in (None, "kept.jsonl"):
        with gpuyard.record(node, path) as recording:
            train.loop(train.stalled, 2)
        report = recording.report()
        lines = [stall.line for stall in report.devices[0].stalls]
        print(json.dumps([lines, report._repr_html_(), str(report)]))
"""


def test_a_block_is_recorded_again_and_again_and_its_report_draws_itself(yard, tmp_path):
    env = os.environ | {"PYTHONPATH": str(JOB.parent), "FORCE_COLOR": "1"}  # as ipykernel sets
    argv = [sys.executable, "-c", NOTEBOOK, yard.sim]
    done = subprocess.run(argv, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    for lines, html, text in map(json.loads, done.stdout.splitlines()):
        assert line_of("metric") in lines[:2]
        assert f"train.py:{line_of('metric')} in stalled" in html and "<html" not in html
        assert "sum(range(1_500_000))" in text and "\x1b" not in text
    assert gpuyard.report(tmp_path / "kept.jsonl").devices[0].stalls


def test_a_block_in_a_traced_job_takes_over_the_tracing(yard, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(JOB.parent))
    monkeypatch.chdir(tmp_path)
    job = f"import train; train.gpu.cuInit(0); train.loop(train.stalled, 1)\n{NOTEBOOK}"
    done = yard.spawn("profile", "--lines", "--json", "--", sys.executable, "-c", job, yard.sim)
    assert "uses CUPTI itself" in json.loads(done.stdout)["notes"][0]
    blocks = [json.loads(line)[0] for line in done.stderr.splitlines() if line.startswith("[[")]
    assert [line_of("metric") in lines[:2] for lines in blocks] == [True, True]


LEFT_ODDLY = """
import atexit, contextlib, os, sys, gpuyard, train
atexit.register((stack := contextlib.ExitStack()).close)
stack.enter_context(gpuyard.record(stack.enter_context(gpuyard.open_node(sys.argv[1])), "r.jsonl"))
if not os.fork():
    sys.exit(0)
os.wait()
train.loop(train.stalled, 2)
"""


def test_a_block_outlives_a_forked_child_and_may_end_at_exit(yard, tmp_path):
    env = os.environ | {"PYTHONPATH": str(JOB.parent)}
    argv = [sys.executable, "-c", LEFT_ODDLY, yard.sim]
    done = subprocess.run(argv, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
    assert (tmp_path / "r.jsonl").read_text().count('"type":"end"') == 1
    assert stall_at(yard.json("report", tmp_path / "r.jsonl")["devices"][0], "metric")["idle_share"]


PROFILED_BLOCK = """
import importlib, json, sys, time, gpuyard, train
module, name, when = sys.argv[2:]
if when == "before":
    importlib.import_module(module)
with gpuyard.open_node(sys.argv[1]) as node, gpuyard.record(node) as recording:
    profiler = importlib.import_module(module)
    train.loop(train.stalled, 2)
    records = getattr(profiler, name)()
report = recording.report()
lines = [stall.line for stall in report.devices[0].stalls]
print(json.dumps([records, getattr(profiler, name) is train.own_profiler, lines, report.notes]))
"""


@pytest.mark.parametrize(
    ("module", "name", "imported"),
    [
        ("torch.autograd.profiler", "_prepare_profiler", "before"),
        ("jaxlib._profiler", "ProfilerSession", "inside"),
    ],
)
def test_a_profiler_inside_a_block_gets_all_of_its_records(yard, tmp_path, module, name, imported):
    file = tmp_path / f"{module.replace('.', '/')}.py"
    file.parent.mkdir(parents=True)
    file.write_text(f"from train import own_profiler as {name}")
    env = os.environ | {"PYTHONPATH": str(JOB.parent)}
    argv = [sys.executable, "-c", PROFILED_BLOCK, yard.sim, module, name, imported]
    done = subprocess.run(argv, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    records, is_restored, lines, notes = json.loads(done.stdout)
    assert (records, is_restored) == (5, True)
    assert line_of("metric") in lines[:2] and "uses CUPTI itself" in notes[0]


AROUND_A_PROFILER = """
import json, sys, gpuyard, train
with gpuyard.open_node(sys.argv[1]) as node:
    for _ in range(2):
        with gpuyard.record(node) as recording:
            train.loop(train.stalled, 1.5)
        result, report = train.hold_cupti(), recording.report()
        print(json.dumps([result, bool(report.devices[0].stalls), report.notes]))
"""


def test_a_block_leaves_cupti_free_at_once_and_does_not_take_it_from_another(yard):
    env = os.environ | {"PYTHONPATH": str(JOB.parent)}
    argv = [sys.executable, "-c", AROUND_A_PROFILER, yard.sim]
    done = subprocess.run(argv, env=env, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    before, (result, has_stalls, notes) = map(json.loads, done.stdout.splitlines())
    assert before[:2] == [0, True]
    assert result and not has_stalls and "another profiler holds CUPTI" in notes[0]


def test_a_blocks_report_refuses_a_slowdown_that_cannot_be(on):
    with gpuyard.open_node(on("h100").sim) as node, gpuyard.record(node, lines=False) as recording:
        pass
    with pytest.raises(gpuyard.BadInput, match="max_slowdown"):
        recording.report(max_slowdown=0)


def test_a_stored_recording_opens():
    (device,) = gpuyard.report(STORED).devices
    assert [(s.line, s.cause, round(s.idle_share, 1)) for s in device.stalls[:2]] == [
        (28, "cpu", 0.4),
        (30, "waiting", 0.1),
    ]
    assert device.kernels == (gpuyard.Kernel(name="wide(float*)", time_share=1, blocks=264),)


def mended(tmp_path):
    """The stored run, as if its metric had been moved and reworded, and its wait replaced."""
    lines = []
    for record in map(json.loads, STORED.read_text().splitlines()):
        if record["type"] == "site":
            record["line"] += 1
            record["source"] += "  # as it was"
            if record.get("cause") == "waiting":
                record |= {"source": "<b>new</b>", "cause": "file"}
        lines.append(json.dumps(record))
    (tmp_path / "after.jsonl").write_text("\n".join(lines))
    return tmp_path / "after.jsonl"


def test_a_comparison_shows_which_stalls_went(on, tmp_path):
    page = tmp_path / "page.html"
    shown = on(None)("report", STORED, mended(tmp_path), "--html", page).stdout
    changes = on(None).json("report", STORED, mended(tmp_path))["stalls"]
    assert {(one["place"], one["change"]) for one in changes} >= {
        ("train.py:29", "same"),
        ("train.py:30", "gone"),
        ("train.py:31", "new"),
    }
    assert "The GPU no longer waits at train.py:30.\nThe GPU now waits at train.py:31." in shown
    assert 'class="number gone"' in page.read_text()
    assert re.findall(r"<h1>(\w+ run):", page.read_text()) == ["First run", "Second run"]
    assert "<b>new</b>" not in page.read_text() and "&lt;b&gt;new" in page.read_text()


@pytest.mark.parametrize(("traces", "startup_s"), [(2, 1), (99, 0)])
def test_compiling_is_start_up_unless_it_goes_on(tmp_path, traces, startup_s):
    records = [json.loads(line) for line in STORED.read_text().splitlines()]
    for trace in [one for one in records if one["type"] == "trace"][:traces]:
        trace["lines"] = [*trace.get("lines", ()), [99, 0.1, 0, 0.1, 0.1, 0, 0]]
    site = {"type": "site", "id": 99, "file": "a.py", "line": 1, "function": "f"}
    records.insert(1, site | {"cause": "compiling"})
    (tmp_path / "run.jsonl").write_text("\n".join(map(json.dumps, records)))
    (device,) = gpuyard.report(tmp_path / "run.jsonl").devices
    assert round(device.startup_s) == startup_s
    assert ("compiling" in [stall.cause for stall in device.stalls]) == (not startup_s)


def edited(tmp_path, **by_type):
    """The stored run's report, with each record of a type updated by its function."""
    records = map(json.loads, STORED.read_text().splitlines())
    changed = (one | by_type.get(one["type"], lambda _: {})(one) for one in records)
    (tmp_path / "run.jsonl").write_text("\n".join(map(json.dumps, changed)))
    return gpuyard.report(tmp_path / "run.jsonl")


def test_lines_whose_sites_are_missing_all_count_as_idle(tmp_path):
    (whole,) = gpuyard.report(STORED).devices
    (device,) = edited(tmp_path, site=lambda one: {"id": 1000 + one.get("id", 0)}).devices
    assert (device.verdict, device.stalls) == ("starved", ())
    assert device.traced_busy == pytest.approx(whole.traced_busy)


def test_a_wide_and_busy_job_gets_a_verdict_without_counters(tmp_path):
    (device,) = edited(tmp_path, trace=lambda _: {"idle_s": 0, "lines": []}).devices
    assert device.verdict == "compute-bound"
    assert "cannot tell arithmetic from waiting for memory" in device.notes[0]


def test_a_busy_neighbour_does_not_hide_that_the_job_is_starved(tmp_path):
    (alone,) = gpuyard.report(STORED).devices
    (shared,) = edited(tmp_path, sample=lambda _: BUSY_NEIGHBOUR).devices
    assert (shared.verdict, shared.stalls[0].line) == (alone.verdict, 28) == ("starved", 28)
    assert shared.stalls[0].idle_share == pytest.approx(alone.stalls[0].idle_share, abs=0.03)
    assert not any("100% of the time" in line for line in shared.evidence)
    assert "its own kernels" in " ".join(shared.notes)


@pytest.mark.parametrize("sample", [{}, BUSY_NEIGHBOUR])
def test_phases_are_judged_by_the_kernels_where_the_run_is(tmp_path, sample):
    (device,) = edited(tmp_path, sample=lambda _: sample).devices
    longest = max(device.phases, key=lambda phase: phase.end_s - phase.start_s)
    assert longest.verdict == device.verdict == "starved"


@pytest.mark.parametrize("counted", [{}, {"gr_active": 1, "sm_active": 0.9}])
@pytest.mark.parametrize("sample", [{}, BUSY_NEIGHBOUR])
def test_runs_are_compared_by_their_kernels_where_one_is_judged_so(tmp_path, sample, counted):
    before = edited(tmp_path, sample=lambda _: sample)
    after = edited(tmp_path, trace=lambda _: {"idle_s": 0, "lines": []}, sample=lambda _: counted)
    idle = sum(stall.idle_share for stall in before.devices[0].stalls)
    assert before.devices[0].traced_busy == pytest.approx(1 - idle, abs=0.02)
    assert compare(before, after).conclusion[0].endswith("kernel running rose from 41% to 100%.")


def test_a_neighbour_that_only_holds_memory_leaves_the_verdict_to_the_counters(tmp_path):
    counted = {"gr_active": 0.45, "sm_active": 0.1, "other_processes": 1}
    (device,) = edited(tmp_path, sample=lambda _: counted).devices
    assert device.evidence[0] == "Kernels ran 45% of the time, on 22% of the SMs."


def test_why_no_lines_are_known_comes_first_and_the_flag_is_not_advised_again(tmp_path):
    report = edited(
        tmp_path,
        trace=lambda _: {"type": "untraced", "note": "CUPTI has refused."},
        sample=lambda _: {"gr_active": 0.3, "sm_active": 0.3},
    )
    assert report.devices[0].verdict == "starved"
    assert "CUPTI has refused." in str(report).splitlines()[1] and "--lines" not in str(report)


def test_long_names_keep_their_ends_and_a_long_line_its_indent(tmp_path):
    names = {"function": "Trainer.Inner." * 5 + "step", "call": "torch.utils.data." * 6 + "fetch"}
    shown = str(edited(tmp_path, site=lambda _: names | {"source": "x = " + "y + " * 40}))
    table = shown.partition("The GPU waits at\n")[2].partition("\n\n")[0].splitlines()
    assert "train.py:28 in " in table[0] and "step, for work on the CPU" in table[0]
    assert table[1].index("x = y") == table[2].index(table[2].strip()) == table[3].index("calls")
    assert table[3].endswith("data.fetch") and "train.py:30" in table[4]


def test_a_share_that_moved_only_with_the_length_of_the_run_is_explained():
    slow = gpuyard.report(STORED)
    (device,) = slow.devices
    wait = replace(device.stalls[1], idle_share=device.stalls[1].idle_share / 0.55)
    fast = replace(slow, devices=(replace(device, seconds=0.55 * device.seconds, stalls=(wait,)),))
    assert compare(slow, fast).conclusion[:2] == (
        "The GPU no longer waits at train.py:28.",
        "At train.py:30 the share rose only because the run is shorter.",
    )
    assert compare(fast, slow).conclusion[:2] == (
        "The GPU now waits at train.py:28.",
        "At train.py:30 the share fell only because the run is longer.",
    )


def test_a_comparison_says_why_it_gives_no_speed(on, tmp_path):
    edited(tmp_path, end=lambda _: {"exit_code": 1})
    shown = on(None)("report", STORED, tmp_path / "run.jsonl").stdout
    assert "A run failed or was cut short" in shown and re.search(r"kernels ran +41% +41%", shown)
