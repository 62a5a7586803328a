"""Keepers and waiters as real processes: stopped, killed, nested, detached and spoken to."""

import os
import signal
import subprocess
import sys

import psutil
import pytest
from msgspec.structs import replace

from gpuyard.backend import open_node
from gpuyard.host.leases import address_of, take, ticket
from gpuyard.host.process_tree import is_running
from gpuyard.model.gpu import usable_devices
from gpuyard.model.lease import WaitRequest
from tests.accounts import as_user, open_to_all
from tests.jobs import HOLD, holders, leases, on_the_gpus
from tests.nodes import node_file, sliced
from tests.sandbox import require_root
from tests.servers import until

ANYWHERE = "env -u CUDA_VISIBLE_DEVICES gpuyard run"
SAY_CANCEL = """import select, sys
from gpuyard.backend import open_node
from gpuyard.host.socket_names import connect
with open_node("h200") as node:
    keeper = connect(node.host, sys.argv[1])
keeper.send(b"cancel")
select.select([keeper], [], [], 20)
print(bool(keeper.recv(99)))"""


def kept(yard, start, *flags):
    """A `run`, its job, its keeper and its deputy."""
    run = start(yard.argv("run", *flags, *HOLD))
    job = psutil.Process(int(run.stdout.readline().split()[0]))
    until(lambda: job.pid in [holder.pid for holder in holders(yard)])
    return run, job, *job.parents()[:2]


def waiting(yard, start, *words):
    run = start(yard.argv("run", "--wait", *words))
    assert "Waiting" in run.stderr.readline()
    return run


@pytest.mark.parametrize(("flags", "then", "code"), [("--time 5s", "sleep 99", 124), ("", ":", 0)])
def test_a_detached_job_is_no_part_of_the_job_that_submits_it(on, tmp_path, flags, then, code):
    yard, script = on("a30"), f"{ANYWHERE} --detach -- sleep 99; {then}"
    done = yard.spawn("run", *flags.split(), "sh", "-c", script, cwd=tmp_path)
    (left,) = yard.json("queue")["holders"]
    assert (done.returncode, left["pid"], left["devices"]) == (code, int(done.stdout), ["1"])
    yard("queue", "cancel", left["pid"])


def test_a_job_that_has_started_an_mps_daemon_leaves_it_to_the_others(on, start):
    yard, soft = on("a30"), ("--soft", "--mem", "1G", "--device", "1")
    outer = start(yard.argv("run", "sh", "-c", f"{ANYWHERE} {' '.join(soft)} sh -c 'echo; cat'"))
    outer.stdout.readline()
    other, *_ = kept(yard, start, *soft)
    outer.stdin.close()
    assert outer.wait(30) == 0
    assert [row["devices"] for row in yard.json("queue")["holders"]] == [["1"]]
    assert on_the_gpus(yard)
    other.stdin.close()
    assert (other.wait(30), on_the_gpus(yard)) == (0, [])


def test_a_job_inside_a_soft_slice_does_not_inherit_its_caps(on):
    inner = f"{ANYWHERE} --device 2 printenv"
    seen = on("a30").spawn("run", "--soft", "--mem", "1G", "--sms", "8", *inner.split()).stdout
    assert ("GPUYARD_DEVICE=2" in seen, "CUDA_MPS_" in seen) == (True, False)


@pytest.mark.parametrize("which", [0, 1], ids=["keeper", "deputy"])
def test_a_stopped_keeper_keeps_no_dead_job_s_gpu(on, start, which):
    yard = on("h200")
    run, job, *keepers = kept(yard, start)
    keepers[which].suspend()
    job.kill()
    assert (run.wait(20), leases(yard).held) == (137, {})


def test_cancel_frees_a_gpu_whose_every_process_is_stopped(on, start):
    yard = on("h200")
    run, job, keeper, deputy = kept(yard, start)
    for process in (deputy, keeper, job, psutil.Process(run.pid)):
        process.suspend()
    yard("queue", "cancel", job.pid)
    assert not leases(yard).held


def test_a_deputy_that_has_taken_over_keeps_the_limit_and_the_exit_code(on, start):
    run, _, keeper, _ = kept(on("h200"), start, "--time", "3s")
    keeper.kill()
    assert run.wait(20) == 124


def test_a_deputy_that_takes_over_goes_on_with_an_ending(on, start, policy):
    policy("grace: 2s")
    yard, deaf = on("h200"), "trap 'echo term' TERM; echo $$; while :; do sleep 0.1; done"
    run = start(yard.argv("run", "sh", "-c", deaf))
    keeper = psutil.Process(int(run.stdout.readline())).parent()
    until(lambda: holders(yard)[0].keeper)
    subprocess.run([sys.executable, "-c", SAY_CANCEL, address_of(holders(yard)[0])], check=True)
    run.stdout.readline()
    keeper.kill()
    assert run.wait(20) == 137


def test_a_job_on_its_soft_parent_s_device_stays_under_those_caps(on):
    inner = ("gpuyard", "run", "--share", "--mem", "1G", "printenv", "GPUYARD_MEMORY_BYTES")
    assert on("h200").spawn("run", "--soft", "--mem", "1G", *inner).stdout == f"{1 << 30}\n"


def test_a_keeper_heeds_only_its_user_and_root(on, start, tmp_path):
    require_root("a second user")
    yard = on("h200")
    run, job, *_ = kept(yard, start)
    open_to_all(tmp_path)
    speak = [sys.executable, "-c", SAY_CANCEL, address_of(holders(yard)[0])]
    assert subprocess.check_output([*as_user(61001), *speak]) == b"False\n"
    assert is_running(job.pid)
    assert subprocess.check_output(speak) == b"True\n"
    assert (run.wait(20), "root has cancelled it" in run.stderr.read()) == (143, True)


def test_a_stopped_waiter_holds_nobody_up_and_can_be_cancelled(on, start):
    yard = on("h200")
    run, *_ = kept(yard, start)
    first, second = (waiting(yard, start, "echo", word) for word in ("first", "second"))
    first.send_signal(signal.SIGSTOP)
    until(lambda: "(stopped)" in yard("queue").stdout)
    assert [w["command"] for w in yard.json("queue")["waiting"]] == ["echo first", "echo second"]
    run.stdin.close()
    assert second.wait(8) == 0
    yard("queue", "cancel", first.pid)
    assert (first.wait(20), leases(yard).queue) == (-signal.SIGTERM, ())


def test_a_waiter_that_cannot_be_served_now_idles_no_healthy_gpu(on, start):
    yard = on("a30")
    run, *_ = kept(yard, start)
    waiter = waiting(yard, start, "--gpus", "4", "true")
    yard("sim", "xid", "3", "95")
    run.stdin.close()
    assert any("asks for" in line for line in waiter.stderr)
    assert "4 whole GPUs (too few usable)" in yard("queue").stdout
    assert yard.spawn("run", "true").returncode == 0


def test_jobs_that_were_over_the_quota_do_not_lock_their_user_out(on, start, policy):
    policy("limits: {gpus: 1}")
    yard = on("a30")
    with open_node("a30") as node, take(node.host, usable_devices(node.gpus())[:1], uid=61001):
        own, *_ = kept(yard, start, "--device", "1")
        for _ in range(2):
            waiting(yard, start, "--device", "0", "--mem", "8G", "true")
        elsewhere = waiting(yard, start, "--device", "2", "--mem", "8G", "true")
        own.stdin.close()
        assert elsewhere.wait(8) == 0
        assert "over quota" not in yard("queue").stdout
        yard("run", "--device", "3", "true")


def test_a_waiter_takes_a_larger_device_as_soon_as_its_quota_allows(on, start, policy, tmp_path):
    policy("limits: {gpus: 1}")
    yard = on(node_file(tmp_path, sliced("a100-40gb", "2g@0", "1g@2"), "a100-40gb"))
    with open_node(yard.sim) as node, ticket(node.host, WaitRequest(uid=61001)) as others:
        own, *_ = kept(yard, start, "--device", "0:1")
        others.want(usable_devices(node.gpus())[:1], "device 0:0")
        run = waiting(yard, start, "--mem", "8G", "true")
        own.stdin.close()
        assert run.wait(8) == 0


def test_jobs_that_wait_for_a_layout_start_in_their_order(on, start, tmp_path):
    yard, order = on("a30"), tmp_path / "order"
    runs = [
        waiting(yard, start, "--profile", "2g", "sh", "-c", f"echo {n} >> {order}") for n in "123"
    ]
    yard("mig", "enable", "-i", "0")
    yard("mig", "create", "2g", "-i", "0")
    assert ([run.wait(30) for run in runs], order.read_text()) == ([0] * 3, "1\n2\n3\n")


def test_cancel_takes_a_waiter_s_pid_before_that_of_a_starter_that_has_gone(on, start):
    yard = on("h200")
    with open_node("h200") as node, take(node.host, usable_devices(node.gpus())) as lease:
        run = waiting(yard, start, "true")
        lease.terms = replace(lease.terms, starter=run.pid)
        lease.name(lease.uid, os.getpid())
        assert "Cancelled the wait" in yard("queue", "cancel", run.pid).stdout


def test_a_waiter_sleeps_on_the_one_ahead_of_it(on, start):
    yard = on("h200")
    kept(yard, start)
    runs = [waiting(yard, start, "true") for _ in range(2)]
    places = [address_of(one) for one in (*holders(yard), *leases(yard).queue)]

    def connections(address):
        with open("/proc/net/unix") as table:
            return sum(line.endswith(f"/{address}\n") for line in table) - 1

    until(lambda: list(map(connections, places)) == [1, 1, 0], 20)
    assert all(run.poll() is None for run in runs)


def test_a_detached_job_has_one_pid_and_its_log_has_its_end(on, tmp_path):
    yard = on("h200")

    def detached(*argv):
        pid = int(yard.spawn("run", "--detach", "--wait", *argv, cwd=tmp_path).stdout)
        return pid, tmp_path / f"gpuyard-{pid}.log"

    (runs, log), (waits, waiter_log) = detached("sleep", "99"), detached("true")
    last, last_log = detached("sh", "-c", "printf 50%%; exit 3")
    state = yard.json("queue")
    assert [row["pid"] for row in (*state["holders"], *state["waiting"])] == [runs, waits, last]
    yard("queue", "cancel", runs, waits, 1, code=2)
    yard("queue", "cancel", runs, waits)
    until(lambda: not any(map(is_running, (runs, waits, last))))
    assert "has cancelled it.\n\ngpuyard: the job has ended, with exit code 143." in log.read_text()
    assert "cancelled before it started" in waiter_log.read_text()
    assert last_log.read_text().startswith("gpuyard: the job: sh -c printf")
    assert last_log.read_text().endswith("50%\ngpuyard: the job has ended, with exit code 3.\n")


def test_a_mistyped_program_is_refused_before_the_wait(on, start, tmp_path):
    yard = on("h200")
    kept(yard, start)
    done = yard.spawn("run", "--detach", "--wait", "pyhton", cwd=tmp_path)
    assert (done.returncode, "cannot run pyhton" in done.stderr) == (127, True)
    assert not [name for name in os.listdir(tmp_path) if name.endswith(".log")]


def test_help_has_every_option_under_a_task(on):
    text = on(None)("run", "--help").stdout
    assert text.index("Share a GPU:") < text.index("--sms") < text.index("Run in a container:")
    assert text.partition("Start nothing:")[2].partition("Example")[0].count("--") == 3
