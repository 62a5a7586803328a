"""`mig apply --drain`."""

import configparser
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from tests.jobs import HOLD, leases
from tests.nodes import node_file, sliced
from tests.servers import until

CONFIG = "version: v1\nmig-configs:\n  a: [{devices: all, mig-enabled: true, mig-devices: {%s}}]\n"


@pytest.fixture
def yard(on, tmp_path):
    return on(node_file(tmp_path, sliced("h100", "4g@0", "3g@4", count=2)))


@pytest.fixture
def apply(tmp_path):
    """The 3g stays, and the 4g goes."""
    (tmp_path / "config.yaml").write_text(CONFIG % "3g: 1, 2g: 2")
    return ("mig", "apply", "-f", tmp_path / "config.yaml", "--drain")


def layouts(yard):
    gpus = yard.json("mig", "list")["gpus"]
    return [" ".join(sorted(one["profile"][:2] for one in gpu["instances"])) for gpu in gpus]


def hold(yard, start, *flags):
    run = start(yard.argv("run", *flags, *HOLD))
    assert run.stdout.readline()
    return run


def draining(yard, start, apply):
    drain = start(yard.argv(*apply))
    assert any("draining: " in line for line in drain.stderr)
    return drain


def test_each_gpu_changes_once_free_and_no_job_overtakes(yard, start, apply):
    first, second = (hold(yard, start, "--profile", "4g") for _ in range(2))
    early = start(yard.argv("run", "--wait", "--mem", "30G", "--profile", "4g", "true"))
    to_come = start(yard.argv("run", "--wait", "--profile", "2g", "printenv", "GPUYARD_DEVICE"))
    until(lambda: len(leases(yard).queue) == 2)
    drain = draining(yard, start, apply)
    waiting = yard.json("queue")["waiting"]
    assert [(one["pid"], one["drain"]) for one in waiting[:1]] == [(drain.pid, True)]
    assert "to drain GPUs 0, 1" in yard("queue").stdout
    refusal = yard("run", "--profile", "4g", "true", code=1).stderr
    assert re.search(rf"change of partitions: a drain by \w+ \(pid {drain.pid}\)", refusal)
    assert "a drain by" in yard("run", "--create", "--mem", "1G", "true", code=1).stderr
    assert yard.spawn("run", "--profile", "3g", "true").returncode == 0  # it stays, so it serves

    second.stdin.close()
    assert to_come.communicate(timeout=60)[0].startswith("1:")
    assert (layouts(yard), drain.poll()) == (["3g 4g", "2g 2g 3g"], None)
    first.stdin.close()
    assert drain.wait(60) == 0
    assert layouts(yard) == ["2g 2g 3g"] * 2
    assert early.poll() is None  # it never got a 4g, and now waits for a layout that has one


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP])
def test_a_drain_ends_with_its_process(yard, start, apply, number):
    holder = hold(yard, start, "--profile", "4g")
    drain = draining(yard, start, apply)
    drain.send_signal(number)
    until(lambda: not leases(yard).ahead(None))
    holder.communicate(timeout=60)
    assert yard.spawn("run", "--profile", "4g", "true").returncode == 0
    if number == signal.SIGTERM:
        assert "it changed GPU 1, and that stays" in drain.stderr.read()


def test_a_wait_bounds_it_and_the_error_says_what_stands(yard, apply):
    yard("sim", "load", "0:0", "narrow")
    yard("sim", "load", "0:1", "narrow")
    said = yard(*apply, "--wait", "1s", code=1).stderr
    assert "The wait ran out" in said
    assert "it changed GPU 1, and that stays" in said
    assert "Nothing was changed" not in said
    yard("sim", "unload", "0")
    assert {step["gpu"] for step in yard.json(*apply)["steps"]} == {0}
    assert yard.json(*apply)["steps"] == []


def test_a_failed_step_is_undone_and_ends_the_drain(yard, apply):
    yard("sim", "fail", 3)
    assert "The drain has ended" in yard(*apply, code=1).stderr
    assert (layouts(yard), leases(yard).queue) == (["3g 4g"] * 2, ())


def test_a_monitor_holds_up_only_the_mode_of_its_own_gpu(on, start, apply, tmp_path):
    yard = on(node_file(tmp_path, "a100-40gb", "a100-40gb"))
    yard("sim", "hold", 0, "dcgm-exporter")
    drain = draining(yard, start, apply)
    until(lambda: layouts(yard) == ["", "2g 2g 3g"])
    yard("sim", "unload", 0)
    assert drain.wait(60) == 0
    assert layouts(yard) == ["2g 2g 3g"] * 2


def test_a_drain_inside_a_job_does_not_wait_on_that_job(yard, apply):
    done = yard.spawn("run", "--profile", "4g", "gpuyard", *apply)
    assert (done.returncode, "no wait could end" in done.stderr) == (1, True)
    assert layouts(yard) == ["3g 4g"] * 2


def test_the_manual_s_timers_are_valid_and_their_commands_run(on, need, tmp_path):
    page = (Path(__file__).parents[3] / "docs/partitioning.md").read_text()
    files = dict(re.findall(r"(?s)```\w+\n# /etc/\S+/([^/\s]+)\n(.*?)```", page))
    units = [name for name in files if name.endswith((".service", ".timer"))]
    assert len(units) == 3
    for name, text in files.items():
        text = text.replace("/opt/gpuyard/bin/gpuyard", shutil.which("gpuyard"))
        (tmp_path / name).write_text(text.replace("/etc/gpuyard", str(tmp_path)))
    argv = [need("systemd-analyze"), "verify", "--man=no", *(tmp_path / name for name in units)]
    verified = subprocess.run(argv, capture_output=True, text=True)
    assert (verified.returncode, verified.stderr) == (0, "")
    service = configparser.RawConfigParser()
    service.read(tmp_path / "gpuyard-layout@.service")
    yard = on("dgx-h100")
    for label, sliced_gpus in (("day", 4), ("night", 0)):
        yard(*service["Service"]["ExecStart"].replace("%i", label).split()[1:])
        assert sum(map(bool, layouts(yard))) == sliced_gpus
