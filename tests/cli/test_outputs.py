"""No output replaces a file of another kind, or any file before there is a result."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.made_up_history import device_info, write_history
from tests.commands import every_command
from tests.disks import fill, in_folder, small_disk
from tests.nodes import recording
from tests.servers import until

STORED = Path(__file__).parents[1] / "stored"
JOB = ("gpuyard", "sim", "job", "narrow", "--print-rate", "--duration")
TRY = ("try", "--sms", "32", "--rate", "steps/s")
OUTPUTS = {
    "profile -o": ("profile", "-o", "OUT", "--device", "0", "--duration", "0.5"),
    "try -o": (*TRY, "-o", "OUT", *JOB, "0.6"),
    "report --html": ("report", STORED / "recording.jsonl", "--html", "OUT"),
    "report --csv": ("report", "history", "--csv", "OUT"),
    "report --workloads": ("report", "history", "--workloads", "OUT"),
    "snapshot -o": ("snapshot", "-o", "OUT"),
    "mig checkpoint -f": ("mig", "checkpoint", "-f", "OUT"),
    "mig generate-config -f": ("mig", "generate-config", "-f", "OUT"),
    "mig generate-config --json": ("mig", "generate-config", "--json", "-f", "OUT"),
    "tune -o": ("tune", "--traffic", "traffic", "-o", "OUT"),
    "tune --save-traffic": ("tune", "--traffic", "traffic", "--save-traffic", "OUT"),
    "tune --html": ("tune", "--traffic", "traffic", "--html", "OUT"),
}


@pytest.mark.parametrize("argv", OUTPUTS.values(), ids=OUTPUTS)
def test_an_output_replaces_its_own_kind_and_no_other(on, tmp_path, monkeypatch, argv):
    monkeypatch.chdir(tmp_path)
    write_history(tmp_path / "history", [device_info(str(n)) for n in range(8)], 1_741_000_000, 1)
    Path("traffic").write_text("src dst bytes\n0 3 1000\n")
    others = ("workloads.yaml", "mig-config.yaml", f"history/{os.listdir(STORED / 'history')[0]}")
    for text in ("import torch\n", *((STORED / name).read_text() for name in others)):
        Path("OUT").write_text(text)
        assert "left as it is" in on("a30")(*argv, code=2).stderr
        assert Path("OUT").read_text() == text
    Path("OUT").unlink()
    for _ in range(2):
        done = on("a30").spawn(*argv)
        assert done.returncode == 0, done.stderr
        assert Path("OUT").stat().st_mtime > 0
        os.utime("OUT", (0, 0))
    assert not list(tmp_path.glob("OUT.*"))


def test_every_output_option_is_in_that_test():
    flags = {"-o", "--html", "--csv", "--workloads", "--save-traffic", "--output-file"}
    found = {
        " ".join([*path, option.opts[0]])
        for path, command in every_command().items()
        for option in command.params
        if flags & set(option.opts) and not option.is_flag and "format" not in option.name
    }
    # The tests of --emit have the first. The second is a switch of dcgm-exporter.
    # The third is a folder, in which `batch` replaces nothing.
    assert found - set(OUTPUTS) == {"fit -o", "serve -o", "batch -o"}


def test_a_generated_config_with_a_layout_of_the_user_s_is_not_replaced(on, tmp_path):
    on("a30")("mig", "generate-config", "-f", file := tmp_path / "config.yaml")
    file.write_text(file.read_text() + "  mine:\n  - {devices: all, mig-enabled: false}\n")
    on("a30")("mig", "generate-config", "-f", file, code=2)


@pytest.mark.parametrize("command", ["profile", "try"])
@pytest.mark.parametrize("job", [("trian.py",), ("-c", "import time; time.sleep(0.6)")])
def test_a_job_that_never_works_spares_the_recording(on, tmp_path, command, job):
    (tmp_path / "runs").mkdir()
    before = (good := recording(tmp_path / "runs/good.jsonl", ["narrow"] * 3)).read_bytes()
    assert "left as it was" in on("h200").spawn(command, "-o", good, sys.executable, *job).stderr
    assert [file.read_bytes() for file in good.parent.iterdir()] == [before]


@pytest.mark.parametrize("command", [("profile",), TRY])
@pytest.mark.parametrize("end", ["fails", "is killed", "is interrupted"])
def test_a_run_that_is_cut_short_opens_beside_the_old_recording(on, tmp_path, command, end):
    before = (good := recording(tmp_path / "good.jsonl", ["idle"] * 3)).read_bytes()
    script = f"{' '.join(JOB)} {2 if end == 'fails' else 60}; exit 3"
    argv = on("h200").argv(*command, "-o", good, "sh", "-c", script)
    with subprocess.Popen(argv, start_new_session=True, stdout=subprocess.DEVNULL) as run:
        (beside,) = until(lambda: list(tmp_path.glob("good.partial-*.jsonl")))
        until(lambda: beside.read_text().count("job_processes") > 5)
        if end != "fails":
            os.killpg(run.pid, signal.SIGKILL if end == "is killed" else signal.SIGINT)
    assert good.read_bytes() == before
    assert on(None).json("report", beside)["devices"][0]["verdict"] == "narrow"


@pytest.mark.parametrize("command", ["profile", "try"])
def test_a_full_disk_is_refused_before_the_job_runs(on, tmp_path, command):
    with small_disk(tmp_path) as disk:
        fill(disk)
        argv = on("h200").argv(command, "-o", "run", "touch", tmp_path / "ran")
        done = subprocess.run(in_folder(disk, argv), capture_output=True, text=True)
        assert (done.returncode, os.listdir(disk)) == (2, ["filler"])
    assert "run: No space left on device. Give -o another place" in done.stderr
    assert not (tmp_path / "ran").exists()


def test_a_disk_that_fills_under_try_costs_the_file_and_not_the_report(on, tmp_path):
    with small_disk(tmp_path) as disk:
        script = f"head -c 2M /dev/zero > {disk}/filler; exec {' '.join(JOB)} 2"
        done = on("h200").spawn(*TRY, "-o", disk / "run", "sh", "-c", script)
    assert (done.returncode, "Tried SMs" in done.stdout) == (1, True)
    assert "run is cut short: No space left on device. The report above" in done.stderr


def test_another_job_s_work_is_no_result(on, tmp_path):
    before = (good := recording(tmp_path / "good.jsonl", ["narrow"] * 3)).read_bytes()
    on("h200")("sim", "load", "0", "compute-bound")
    assert on("h200").spawn("profile", "-o", good, "sleep", "1").returncode == 0
    assert good.read_bytes() == before


def test_an_option_or_the_report_s_own_file_is_not_taken_for_an_output(on, tmp_path):
    report = ("report", STORED / "history", "--csv", "--json")
    assert "no name for a file" in on(None)(*report, code=2).stderr
    with open(tmp_path / "both", "w") as both:
        argv = on("h200").argv("profile", "-o", "/dev/stdout", "true")
        assert subprocess.run(argv, stdout=both).returncode == 2


def test_a_job_is_not_detached_with_its_log_on_a_full_disk(on, tmp_path):
    with small_disk(tmp_path) as disk:
        fill(disk)
        argv = on("h200").argv("run", "--detach", "touch", tmp_path / "ran")
        done = subprocess.run(in_folder(disk, argv), capture_output=True, text=True)
    assert (done.returncode, "No space left" in done.stderr) == (2, True)
    assert not (tmp_path / "ran").exists()


def test_a_recording_and_its_page_hold_no_key(on, tmp_path):
    file, page = tmp_path / "run", tmp_path / "page.html"
    on("h200").spawn("profile", "-o", file, "sh", "-c", "sleep 0.5", "--api-key", "sesame")
    assert on(None).json("report", file)["command"][-2:] == ["--api-key", "***"]
    assert "sesame" not in file.read_text()
    recording(file, ["narrow"] * 3, command=("python", "serve.py", "-p", "sesame"))
    on(None)("report", file, "--html", page)
    assert ("sesame" in page.read_text(), "python serve.py" in page.read_text()) == (False, True)


@pytest.mark.parametrize(
    "argv",
    [
        ("run", "--time", "2", "true"),
        ("profile", "--duration", "2", "true"),
        ("tune", "--duration", "2", "true"),
        ("mig", "apply", "--hook-timeout", "2"),
    ],
)
def test_a_duration_that_ends_a_program_needs_its_unit(on, argv):
    assert "2 has no unit. Write 2s, 2m" in on("h200")(*argv, code=2).stderr
