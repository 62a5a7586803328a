"""GPUs with a display, with jobs that gpuyard did not start, and in another compute mode."""

import time

import pytest

from gpuyard.backend import open_node
from gpuyard.model.display import displays_among
from gpuyard.model.gpu import Device, Gpu, Process
from gpuyard.model.units import MIB
from gpuyard.run.keeping.activity import DeviceActivity, is_working
from tests.exporter.serving import serving
from tests.jobs import HOLD
from tests.nodes import node_file, workloads_file

WHERE = ("printenv", "GPUYARD_DEVICE")
JOB = ("gpuyard", "sim", "job", "narrow", "--print-rate", "--duration")
NOTEBOOK = ("idle", "--mem", "500M", "--name", "python -m ipykernel")


@pytest.mark.parametrize(
    ("command", "mib", "lists", "beside_xorg", "is_display"),
    [
        ("/usr/lib/xorg/Xorg vt2", 4, "G", False, True),
        ("/usr/bin/gnome-shell", 1500, "CG", False, True),
        (None, 4, "G", False, True),  # as from a container
        ("firefox", 400, "G", True, True),
        ("nautilus", 30, "CG", True, True),
        ("python render.py", 400, "G", False, False),
        ("blender", 4000, "G", True, False),
        ("python sim.py", 600, "CG", True, False),
        ("python a.py", 100, "C", True, False),
    ],
)
def test_a_desktop_is_told_from_a_job(command, mib, lists, beside_xorg, is_display):
    processes = [Process(pid=7, command=command, memory_bytes=mib * MIB)]
    processes += [Process(pid=1, command="Xorg", memory_bytes=4 * MIB)] * beside_xorg
    drawing, computing = [1, *[7] * ("G" in lists)], [7] * ("C" in lists)
    assert (7 in displays_among(processes, drawing, computing)) == is_display


@pytest.mark.parametrize("model", ["rtx-4090", "rtx-pro-6000"])
def test_a_workstation_runs_tries_fits_and_serves(on, tmp_path, model):
    yard = on(node_file(tmp_path, {"model": model, "display": True}))
    for how in ((), ("--soft", "--mem", "1G"), ("--share", "--mem", "1G")):
        done = yard.spawn("run", *how, *WHERE)
        assert (done.stdout, "Xorg" in done.stderr) == ("0\n", False)
    tried = yard.spawn("try", "--sms", "32", "--rate", "steps/s", *JOB, "0.6")
    assert (tried.returncode, "Another job" in tried.stdout) == (0, False)
    file = workloads_file(tmp_path, a={"memory": "1G", "command": list(WHERE)})
    (whole,) = yard.json("fit", file)["assignments"]
    assert whole["profile"] is None  # MIG cannot be turned on beneath a display
    for how in ((), ("--soft",)):
        assert "a/0 | 0\n" in yard.spawn("up", file, *how).stdout
    assert yard.spawn("run", "--workload", f"{file}:a").stdout == "0\n"
    file = workloads_file(tmp_path, a={"gpus": 1})
    assert yard.json("fit", file, "--soft")["gpus_used"] == 1


def test_a_display_is_shown_but_neither_queued_nor_billed_and_still_blocks_mig(on, tmp_path):
    yard = on(node_file(tmp_path, {"model": "h100", "display": True}))
    assert "display  4 MiB  Xorg" in yard("status").stdout
    assert [one["display"] for one in yard.json("status")["gpus"][0]["processes"]] == [True]
    assert yard.json("queue")["unleased"] == []
    with serving(yard, "--record", tmp_path / "history"):
        time.sleep(0.5)
    assert on(None).json("report", tmp_path / "history")["jobs"] == []
    assert "Xorg" in yard("mig", "enable", "-i", "0", code=1).stderr
    yard("sim", "unload", "0")
    yard("snapshot", "-o", tmp_path / "copy.yaml")
    assert "display: true" in (tmp_path / "copy.yaml").read_text()
    assert on(tmp_path / "copy.yaml").spawn("run", "true").returncode == 0


def test_the_memory_of_a_display_is_not_given_out(on, tmp_path):
    yard = on(node_file(tmp_path, "rtx-4090"))
    yard("sim", "load", "0", "idle", "--mem", "3G", "--name", "/usr/bin/gnome-shell")
    assert "its display leaves only" in yard("run", "--mem", "22G", "true", code=1).stderr
    assert "neither reserved" in yard("run", "--soft", "--mem", "22G", "true", code=1).stderr
    yard("fit", workloads_file(tmp_path, a={"memory": "10G", "replicas": 2}), "--soft", code=1)


@pytest.mark.parametrize("how", ["--soft", "--share"])
def test_the_room_beside_a_notebook_is_used_once_no_free_gpu_serves(on, start, tmp_path, how):
    yard = on(node_file(tmp_path, "h100", "h100"))
    yard("sim", "load", "0", *NOTEBOOK)
    assert start(yard.argv("run", how, "--mem", "70G", *HOLD)).stdout.readline().endswith(" 1\n")
    assert yard.spawn("run", how, "--mem", "2G", *WHERE).stdout == "1\n"
    beside = yard.spawn("run", how, "--mem", "20G", *WHERE)
    assert (beside.stdout, "500 MiB) python -m ipykernel" in beside.stderr) == ("0\n", True)
    assert "in use by" in yard("run", "true", code=1).stderr


def test_a_stray_s_memory_counts_on_top_of_what_is_reserved(on, start, tmp_path):
    yard = on(node_file(tmp_path, "h100"))
    yard("sim", "load", "0", "idle", "--mem", "30G")
    start(yard.argv("run", "--share", "--mem", "30G", *HOLD)).stdout.readline()
    said = yard("run", "--share", "--mem", "30G", "true", code=1).stderr
    assert "only 19.6 GiB is neither reserved nor used, beside" in said


def test_a_stray_in_a_container_is_named_and_counted_beside_other_leases(on, start, tmp_path):
    yard = on(node_file(tmp_path, "h100"))
    pid = yard("sim", "load", "0", "idle", "--mem", "30G").stderr.split("pid ")[1].split()[0]
    with open_node(yard.sim) as node:
        folder = node.host.path(f"/proc/{pid}")
    (folder / "cgroup").write_text(f"0::/system.slice/docker-{'a' * 64}.scope\n")
    assert "python train.py" in yard.spawn("run", "--share", "--mem", "1G", "true").stderr
    (folder / "stat").write_text(f"{pid} (python) S{' 0' * 19}\n")  # it started at boot
    start(yard.argv("run", "--share", "--mem", "30G", *HOLD)).stdout.readline()
    said = yard("run", "--share", "--mem", "30G", "--dry-run", "true", code=1).stderr
    assert "only 19.6 GiB is neither reserved nor used, beside" in said


def test_a_job_is_not_idle_beside_a_hidden_process_that_draws_and_may_be_its_own():
    device = Device(Gpu(index=0, processes=(Process(pid=7, display=True),)))
    assert is_working(DeviceActivity(device, True, {7}), own_pids=()) is None


def test_a_soft_plan_goes_beside_a_notebook_only_when_it_must(on, tmp_path):
    yard = on(node_file(tmp_path, "h100", "h100"))
    yard("sim", "load", "0", *NOTEBOOK)

    def plan(replicas, *flags):
        file = workloads_file(tmp_path, a={"memory": "30G", "replicas": replicas})
        planned = yard.json("fit", file, "--soft", *flags)
        return [one["gpu"] for one in planned["assignments"]], "ipykernel" in str(planned["notes"])

    assert plan(2) == ([1, 1], False)
    assert plan(3) == ([0, 1, 1], True)
    assert plan(2, "--keep-whole", 1) == ([0, 0], True)
    file = workloads_file(tmp_path, a={"memory": "30G", "replicas": 5})
    assert "ipykernel" in yard("fit", file, "--soft", code=1).stderr


def test_queue_shows_a_stray_s_age_and_memory(on):
    began = time.time()
    on("h200")("sim", "load", "0", *NOTEBOOK)
    (stray,) = on("h200").json("queue")["unleased"]
    assert (stray["memory_bytes"], stray["since"]) == (500 * MIB, pytest.approx(began, abs=30))
    assert " s  500 MiB  python -m ipykernel" in on("h200")("queue").stdout


def test_a_prohibited_gpu_is_never_chosen_and_doctor_names_it(on, tmp_path):
    yard = on(node_file(tmp_path, {"model": "t4", "compute_mode": "prohibited"}, "t4"))
    for how in ((), ("--soft", "--mem", "1G"), ("--share", "--mem", "1G")):
        assert yard.spawn("run", *how, *WHERE).stdout == "1\n"
    for how in (("--device", 0), ("--gpus", 2)):  # a wait would keep everyone from GPU 1
        assert "compute mode is prohibited" in yard("run", "--wait", *how, "true", code=2).stderr
    file = workloads_file(tmp_path, a={"memory": "1G"})
    for how in ((), ("--soft",)):
        assert [one["gpu"] for one in yard.json("fit", file, *how)["assignments"]] == [1]
    assert "compute-prohibited" in [f["code"] for f in yard.json("doctor", code=None)["findings"]]


@pytest.mark.parametrize(
    ("first", "second", "joins"),
    [
        ("--share", "--share", False),
        ("--share", "--soft", False),
        ("--soft", "--share", False),
        ("--soft", "--soft", True),
    ],
)
def test_an_exclusive_gpu_takes_one_process_or_one_mps_server(
    on, start, tmp_path, first, second, joins
):
    yard = on(node_file(tmp_path, {"model": "h100", "compute_mode": "exclusive"}))
    running = start(yard.argv("run", first, "--mem", "4G", *JOB, "60"))
    running.stdout.readline()
    done = yard.spawn("run", second, "--mem", "4G", *JOB, "0.1")
    assert (done.returncode, "its compute mode is exclusive" in done.stderr) == (
        1 - joins,
        not joins,
    )
    yard("queue", "cancel", running.pid)


def test_try_ends_its_mps_server_before_it_repeats_the_whole_run_on_an_exclusive_gpu(on, tmp_path):
    yard = on(node_file(tmp_path, {"model": "h200", "compute_mode": "exclusive"}))
    flags = ("--sms", "16", "--max-slowdown", "1.62", "--rate", "steps/s", "--duration", "0.3s")
    done = yard.spawn("try", *flags, *JOB, "60")
    assert (done.returncode, done.stderr.count("the whole device") > 1) == (0, True), done.stderr
