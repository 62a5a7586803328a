"""`run` on devices and slices: choosing, leases, the keeper and signals."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path

import psutil
import pytest

from gpuyard.backend import open_node
from gpuyard.host.leases import take
from gpuyard.model.gpu import usable_devices
from tests.jobs import HOLD, leases
from tests.nodes import FIFTY_SIX, node_file, recording, sliced
from tests.sandbox import AS_NOBODY, require_root
from tests.servers import until
from tests.topologies import HIGH, bridged_pairs

NOBODY = 65534


@pytest.fixture
def mixed(on, tmp_path):
    """Devices 0:0 (3g.40gb), 0:1 (2g.20gb), 0:2 and 0:3 (1g.10gb), and the whole GPU 1."""
    return on(node_file(tmp_path, sliced("h100", "3g@4", "2g@0", "1g@2", "1g@3"), "h100"))


def chosen(yard, *flags):
    jobs = json.loads(yard("run", "--dry-run", "--json", *flags, "true").stdout)["jobs"]
    return [device["device"] for job in jobs for device in job["devices"]]


def test_smallest_device_that_serves_is_chosen(mixed):
    by_name = {
        d["profile"]: f"0:{d['index']}" for d in mixed.json("mig", "list")["gpus"][0]["instances"]
    }
    assert chosen(mixed, "--mem", "15G") == [by_name["2g.20gb"]]
    assert chosen(mixed, "--mem", "20G") == [by_name["3g.40gb"]]  # 2g.20gb has less than its name
    assert chosen(mixed, "--mem", "50G") == ["1"]
    assert (
        chosen(mixed, "--profile", "3g") == chosen(mixed, "--profile", "9") == [by_name["3g.40gb"]]
    )
    assert len(chosen(mixed, "--each", "--profile", "1g.10gb")) == 2
    assert chosen(mixed, "--each", "--device", "0") == ["0:0", "0:1", "0:2", "0:3"]


def test_like_takes_the_slice_that_the_recording_needs(on, tmp_path):
    yard = on(node_file(tmp_path, sliced("h200", "3g@4", "1g@0"), "h200"))
    plans = [
        yard("run", "--dry-run", "--like", recording(tmp_path / "job.jsonl", [kind] * 20), "true")
        for kind in ("one-block", "compute-bound")
    ]
    assert "1g.18gb" in plans[0].stdout
    assert "NVIDIA H200" in plans[1].stdout


def test_gpus_takes_the_best_connected_free_set_or_nothing(on):
    yard = on("dgx-1")
    with open_node("dgx-1") as node:
        lease = take(node.host, usable_devices(node.gpus())[:1])
    with lease:
        assert chosen(yard, "--gpus", 4) == ["4", "5", "6", "7"]
        assert "leased to" in yard("run", "--gpus", 8, "true", code=1).stderr
        assert len(leases(yard).held) == 1


def test_inherited_visible_devices_are_respected(on, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,2")
    assert chosen(on("dgx-1")) == ["5"]
    assert "outside the inherited" in on("dgx-1")("run", "--device", 0, "true", code=2).stderr
    said = on("dgx-1")("run", "--gpus", 3, "true", code=2).stderr
    assert "needs 3 whole GPUs, and the inherited CUDA_VISIBLE_DEVICES has 2" in said


def test_create_is_advised_only_where_a_gpu_has_mig(on):
    assert "--create" in on("a30")("run", "--profile", "1g", "true", code=2).stderr
    assert "--create" not in on("dgx-1")("run", "--profile", "1g", "true", code=2).stderr


def test_device_with_a_process_or_unseen_processes_is_not_free(on, tmp_path):
    yard = on("a30")
    yard("sim", "load", "0", "narrow")
    assert chosen(yard) == ["1"]
    yard("sim", "unload", "0")
    blind = node_file(tmp_path, "a30", faults={"nvmlDeviceGetComputeRunningProcesses_v3": 4})
    assert "cannot be seen" in on(blind)("run", "true", code=1).stderr


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        (("--mem", "200G", "--wait"), "this node has none"),
        (("--profile", "7g"), "a 7g slice"),
        (("--profile", "big"), "not a MIG profile name"),
        (("--device", "0"), "holds 4 devices"),
        (("--device", "0:0", "--mem", "60G"), "0:0 is not"),
        (("--share",), "needs --mem"),
        (("--podman", ""), "--podman is given an empty name"),
        (("--gpus", 1, "--each"), "does not go with --gpus"),
        (("--num-procs", 2, "--wait"), "does not go with an MPI job"),
    ],
)
def test_impossible_requests_are_refused_at_once(mixed, flags, error):
    assert error in mixed("run", *flags, "true", code=2).stderr


def test_arguments_input_cpus_and_exit_code_pass_unchanged(on, tmp_path):
    words = ["two words", "it's", '"$HOME"', "", "--mem", "*"]
    script = (
        "import json, os, sys; "
        "print(json.dumps([sys.argv[1:], input(), *os.sched_getaffinity(0)])); sys.exit(42)"
    )
    yard = on(bridged_pairs(tmp_path))
    done = yard.spawn("run", "--", sys.executable, "-c", script, *words, input="typed\n")
    assert (done.returncode, json.loads(done.stdout)) == (42, [words, "typed", HIGH])
    masks = ("grep", "^Sig[BI]", "/proc/self/status")
    assert yard.spawn("run", *masks).stdout == subprocess.check_output(masks, text=True)
    assert yard.spawn("run", "no-such-program").returncode == 127
    assert not leases(yard).held


def test_exit_code_comes_through_where_the_caller_ignores_sigchld(mixed):
    ignore = partial(signal.signal, signal.SIGCHLD, signal.SIG_IGN)
    assert mixed.spawn("run", "sh", "-c", "exit 7", preexec_fn=ignore).returncode == 7


@pytest.mark.parametrize("waiting", [False, True])
def test_ctrl_c_stops_a_shell_s_loop_of_runs(mixed, start, terminal, waiting):
    keyboard, tty = terminal
    argv = mixed.argv("run", "--wait", "--profile", "3g", *HOLD)
    if waiting:
        start(argv).stdout.readline()
    loop = 'for turn in 1 2; do "$@"; exit 1; done'
    bash = ["env", "--default-signal=INT", "setsid", "--ctty", "bash", "-c", loop, "bash"]
    shell = start([*bash, *argv], stdin=tty)
    (shell.stderr if waiting else shell.stdout).readline()
    os.write(keyboard, b"\x03")
    assert shell.wait(60) == -signal.SIGINT
    assert len(leases(mixed).held) == waiting


def test_ctrl_c_reaches_the_job_once(mixed, start, terminal):
    script = (
        "import signal, sys; signal.pthread_sigmask(signal.SIG_BLOCK, [2]); print(flush=True); "
        "signal.sigwait([2]); sys.exit(50 + bool(signal.sigtimedwait([2], 1)))"
    )
    keyboard, tty = terminal
    argv = ["setsid", "--ctty", *mixed.argv("run", sys.executable, "-c", script)]
    run = start(argv, stdin=tty)
    run.stdout.readline()
    until(lambda: any(h.pid != run.pid for held in leases(mixed).held.values() for h in held))
    os.write(keyboard, b"\x03")
    assert run.wait(60) == 50


@pytest.mark.parametrize("victim", ["job", "gpuyard"])
def test_signal_ends_the_job_and_frees_its_slice(mixed, start, victim):
    run = start(mixed.argv("run", *HOLD))
    job = int(run.stdout.readline().split()[0])
    until(lambda: str(job) in mixed("status").stdout)
    number = signal.SIGKILL if victim == "job" else signal.SIGTERM
    os.kill(job if victim == "job" else run.pid, number)
    assert run.wait(60) == 128 + number
    assert not leases(mixed).held


@pytest.mark.parametrize("victim", ["gpuyard", "keeper"])
def test_killing_gpuyard_does_not_free_a_slice_whose_job_runs(mixed, start, victim):
    run = start(mixed.argv("run", "--profile", "3g", *HOLD))
    job = int(run.stdout.readline().split()[0])
    until(lambda: str(job) in mixed("status").stdout)
    os.kill(run.pid if victim == "gpuyard" else psutil.Process(job).ppid(), signal.SIGKILL)
    assert f"pid {job}" in mixed.spawn("run", "--profile", "3g", "true").stderr
    run.stdin.close()
    assert run.wait(60) == (-signal.SIGKILL if victim == "gpuyard" else 0)
    until(lambda: not leases(mixed).held)


def test_lease_lasts_while_a_daemon_of_the_job_does(mixed, tmp_path):
    daemon = f"until [ -e {tmp_path}/stop ]; do sleep 0.1; done"
    done = mixed.spawn("run", "sh", "-c", f"setsid sh -c '{daemon}' > /dev/null 2>&1 &")
    held = leases(mixed).held
    (tmp_path / "stop").touch()
    assert (done.returncode, len(held)) == (0, 1)
    until(lambda: not leases(mixed).held)


def test_waiters_are_served_in_order_and_nobody_slips_past(mixed, start, tmp_path):
    holder = start(mixed.argv("run", "--profile", "3g", *HOLD))
    holder.stdout.readline()
    waiters = []
    for turn in range(3):
        script = f"echo {turn} >> {tmp_path}/order"
        waiters.append(start(mixed.argv("run", "--wait", "--profile", "3g", "sh", "-c", script)))
        assert "Waiting" in waiters[-1].stderr.readline()
    assert mixed.spawn("run", "--profile", "2g", "true").returncode == 0
    holder.stdin.close()
    assert [waiter.wait(90) for waiter in waiters] == [0, 0, 0]
    assert (tmp_path / "order").read_text().split() == ["0", "1", "2"]


def test_shares_pack_onto_one_gpu_until_it_is_full(on, start):
    yard = on("a30")
    runs = [start(yard.argv("run", "--share", "--mem", "10G", *HOLD)) for _ in range(3)]
    assert sorted(Counter(run.stdout.readline().split()[1] for run in runs).values()) == [1, 2]
    assert chosen(yard) == ["2"]
    runs[0].stdin.close()
    assert "Nothing enforces it" in runs[0].stderr.read()


def test_each_starts_a_process_on_every_slice(mixed):
    script = (
        "echo $GPUYARD_INDEX/$GPUYARD_COUNT $CUDA_VISIBLE_DEVICES; exit $((GPUYARD_INDEX / 3 * 5))"
    )
    done = mixed.spawn("run", "--each", "sh", "-c", script)
    numbers, uuids = zip(*sorted(map(str.split, done.stdout.splitlines())), strict=True)
    assert (done.returncode, numbers) == (5, ("0/4", "1/4", "2/4", "3/4"))
    assert set(uuids) == {one["uuid"] for one in mixed.json("mig", "list")["gpus"][0]["instances"]}


@pytest.mark.parametrize("killed", [False, True])
def test_created_slice_is_safe_while_its_job_runs_and_gone_after(on, start, tmp_path, killed):
    yard = on(node_file(tmp_path, {"model": "h100", "mig": True}))

    def profiles():
        return [one["profile"] for one in yard.json("mig", "list")["gpus"][0]["instances"]]

    assert "2g.20gb" in yard("run", "--create", "--profile", "2g", "--dry-run", "true").stdout
    run = start(yard.argv("run", "--create", "--mem", "25G", *HOLD))
    job = run.stdout.readline().split()[0]
    until(lambda: job in yard("status").stdout)
    if killed:
        run.kill()
    assert job in yard("mig", "disable", "-i", "0", "-y", code=1).stderr
    assert profiles() == ["3g.40gb"]
    run.stdin.close()
    run.wait(60)
    until(lambda: not profiles(), 60 * killed)


def test_under_sudo_the_job_runs_as_the_caller(mixed):
    require_root("sudo")
    sudo = os.environ | {"SUDO_UID": str(NOBODY), "SUDO_GID": str(NOBODY)}
    assert mixed.spawn("run", "id", "-u", env=sudo).stdout == f"{NOBODY}\n"


def test_sixty_runs_of_two_users_never_share_one_of_56_slices(on, start, monkeypatch):
    require_root("a second user")
    folder = Path(tempfile.mkdtemp(dir="/tmp"))
    folder.chmod(0o755)
    monkeypatch.setenv("GPUYARD_STATE_DIR", str(folder / "state"))
    yard = on(node_file(folder, FIFTY_SIX))
    yard("topo")
    taken = folder / "taken"
    taken.mkdir()
    taken.chmod(0o777)
    # A second mkdir of one slice fails the job. Each holds its slice until its input is closed.
    script = (
        f"set -e; mkdir {taken}/$CUDA_VISIBLE_DEVICES; cat; rmdir {taken}/$CUDA_VISIBLE_DEVICES"
    )
    argv = yard.argv("run", "--wait", "sh", "-c", script)
    try:
        runs = [start([*user, *argv], cwd="/") for user in ((), AS_NOBODY) * 30]
        until(lambda: len(list(taken.iterdir())) == 56 and len(leases(yard).queue) == 4, 240)
        assert {path.stat().st_uid for path in taken.iterdir()} == {0, NOBODY}
        for run in runs:
            run.stdin.close()
        assert [run.wait(120) for run in runs] == [0] * 60
    finally:
        shutil.rmtree(folder)
