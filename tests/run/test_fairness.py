"""The queue, the policy, and leases that hold up."""

import json
import os
import signal
import socket
import subprocess
import time
from base64 import urlsafe_b64encode
from hashlib import blake2b

import psutil
import pytest

from gpuyard.backend import open_node
from gpuyard.host.leases import read_leases, take, ticket
from gpuyard.host.socket_names import bound_names
from gpuyard.model.errors import BadInput
from gpuyard.model.gpu import Device, Gpu, usable_devices
from gpuyard.model.lease import WaitRequest, lease_keys
from gpuyard.run.fairness.policy import Limits, parse_policy
from tests.jobs import HOLD, holders, leases
from tests.nodes import node_file, sliced
from tests.sandbox import AS_NOBODY, require_root
from tests.servers import until

POLICY = """version: v1
limits: {gpus: 2, time: 24h, idle: 30m}
on-idle: end
groups:
  staff: {gpus: 4}
  games: {gpus: 1, time: unlimited}
users:
  backup: {gpus: 0.5}
"""
WITHOUT_A_NEW_PID = """import os
from gpuyard.run.detach import detach
os.fork, os.setsid = lambda: 0, lambda: None
detach(["a.py"], print)
print("new")"""


def test_a_limit_is_the_user_s_or_the_most_of_their_groups():
    found = parse_policy(POLICY, "policy")
    assert found.of("x", []) == Limits(gpus=2, time_s=86400, idle_s=1800, ends_idle=True)
    assert found.of("x", ["games"]).gpus == 1
    assert found.of("x", ["games", "staff"]) == Limits(gpus=4, idle_s=1800, ends_idle=True)
    assert found.of("backup", ["staff"]).gpus == 0.5
    assert parse_policy("\ufeff" + POLICY.replace("\n", "\r\n"), "policy") == found


@pytest.mark.parametrize(
    ("old", "new", "error"),
    [
        ("gpus: 2", "gpu: 2", "line 2: unknown key 'gpu'"),
        ("gpus: 2", "gpus: two", "line 2: gpus: 'two' is not a number"),
        ("gpus: 2", "gpus: -1", "line 2"),
        ("gpus: 2", "gpus: null", "line 2"),
        ("24h", "0", "line 2: time: 0 would end"),
        ("24h", "24", "line 2: time: 24 has no unit"),
        ("on-idle: end", "on-idle: kill", "line 3: on-idle is warn, park or end"),
        ("{gpus: 4}", "4", "line 5"),
        ("limits: {gpus: 2, time: 24h, idle: 30m}", "limits:", "line 2"),
        ("on-idle: end", "grace: 5", "line 3: grace: 5 has no unit"),
        ("backup", "bakcup", "line 8: this node has no user 'bakcup'"),
        ("backup: {gpus: 0.5}", "root: {gpus: 1}\n  0: {gpus: 2}", "line 9: 0 is the same user"),
        ("staff", "stafff", "line 5: this node has no group 'stafff'"),
        ("v1", "v2", "reads version v1"),
    ],
)
def test_a_broken_policy_names_its_line(old, new, error):
    with pytest.raises(BadInput, match=error):
        parse_policy(POLICY.replace(old, new), "policy")


def test_a_broken_or_missing_policy_never_means_no_limits(on, policy, monkeypatch):
    policy("limits: [")
    assert "No job starts" in on("h200")("run", "true", code=2).stderr
    monkeypatch.setenv("GPUYARD_POLICY", "/none/such")
    assert "No job starts" in on("h200")("run", "true", code=2).stderr


def test_a_misspelt_user_starts_no_job_under_the_wrong_limit_and_doctor_says_so(on, policy):
    policy("limits: {time: 1s}\nusers: {no-such-user: {time: unlimited}}")
    assert "no user 'no-such-user'" in on("h200")("run", "true", code=2).stderr
    findings = on("h200").json("doctor", code=1)["findings"]
    assert "no-such-user" in next(f["cause"] for f in findings if f["code"] == "broken-policy")


def test_a_user_or_group_may_be_given_by_number(on, policy):
    for entry in (
        f"users: {{{os.getuid()}: {{gpus: 1}}}}",
        f"groups: {{{os.getgid()}: {{gpus: 1}}}}",
    ):
        policy(entry)
        assert "quota for you is 1" in on("a30")("run", "--gpus", 2, "true", code=2).stderr


@pytest.mark.parametrize("how", ["--soft", "--share"])
def test_a_job_with_no_cap_on_sms_counts_as_its_whole_gpu_but_only_once(on, policy, start, how):
    yard, small = on("dgx-h100"), ("run", how, "--mem", "1G")
    policy("limits: {gpus: 0.5}")
    said = yard(*small, "true", code=2).stderr
    assert ("counts as 1 GPUs" in said, "--sms" in said) == (True, True)
    policy("limits: {gpus: 1}")
    start(yard.argv(*small, "--device", 3, *HOLD)).stdout.readline()
    assert "you hold 1 of your quota" in yard(*small, "--device", 2, "true", code=1).stderr
    assert yard.spawn(*small, "printenv", "GPUYARD_DEVICE").stdout == "3\n"


def test_capped_slices_on_one_gpu_count_as_the_larger_of_their_sums(on, policy, start):
    policy("limits: {gpus: 0.5}")
    yard = on("dgx-h100")
    start(yard.argv("run", "--soft", "--mem", "30G", "--sms", 8, *HOLD)).stdout.readline()
    assert yard.spawn("run", "--soft", "--mem", "1G", "--sms", 58, "true").returncode == 0
    assert "quota" in yard("run", "--soft", "--mem", "1G", "--sms", 60, "true", code=1).stderr


def test_the_admin_s_policy_cannot_be_replaced_by_a_variable(on, policy):
    policy("limits: {gpus: 8}")
    with open_node("dgx-1") as node:
        node.host.path("/etc/gpuyard").mkdir(parents=True, exist_ok=True)
        node.host.path("/etc/gpuyard/policy.yaml").write_text("version: v1\nlimits: {gpus: 1}")
    assert "quota for you is 1" in on("dgx-1")("run", "--gpus", 2, "true", code=2).stderr


def test_quota_holds_under_simultaneous_starts_and_holds_nobody_else_up(on, policy, start):
    require_root("a second user")
    policy("limits: {gpus: 2}")
    yard = on("a30")
    yard("topo")
    runs = [start(yard.argv("run", "--wait", *HOLD)) for _ in range(4)]
    until(lambda: [waiter.over_quota for waiter in leases(yard).queue] == [True, True])
    assert len(holders(yard)) == 2
    assert "you hold 2 of your quota of 2" in yard("run", "true", code=1).stderr
    other = subprocess.run([*AS_NOBODY, *yard.argv("run", "true")], cwd="/", check=False)
    assert other.returncode == 0
    for run in runs:
        run.stdin.close()
    assert [run.wait(60) for run in runs] == [0] * 4


def test_slices_count_as_their_share_of_a_gpu(on, policy, start, tmp_path):
    policy("limits: {gpus: 0.6}")
    yard = on(node_file(tmp_path, sliced("h100", "3g@4", "2g@0", "1g@2"), "h100"))
    start(yard.argv("run", "--profile", "3g", *HOLD)).stdout.readline()
    assert "needs 0.286 more" in yard("run", "--profile", "2g", "true", code=1).stderr
    assert "quota" in yard("run", "--soft", "--mem", "1G", "--sms", "25%", "true", code=1).stderr
    assert yard.spawn("run", "--profile", "1g", "true").returncode == 0


def test_a_waiter_holds_nobody_from_a_device_that_is_over_its_quota(on, policy, start, tmp_path):
    yard = on(node_file(tmp_path, sliced("h100", "1g@0"), "h100"))
    policy("limits: {gpus: 2}")
    start(yard.argv("run", *HOLD)).stdout.readline()
    policy("limits: {gpus: 0.5}")
    assert "too large" in start(yard.argv("run", "--wait", "true")).stderr.readline()
    policy("limits: {gpus: 2}")
    assert yard.spawn("run", "--gpus", "1", "true").returncode == 0


def test_each_over_the_quota_is_not_told_to_wait(on, policy):
    policy("limits: {gpus: 2}")
    assert "counts as 4 GPUs" in on("a30")("run", "--each", "true", code=2).stderr


def test_time_limit_warns_then_terminates_then_kills(on, policy):
    policy("limits: {time: 1h}\ngrace: 0.5s")
    assert "over the policy's limit" in on("h200")("run", "--time", "2h", "true", code=2).stderr
    stubborn = "trap 'echo saved' TERM; while :; do sleep 0.1; done"
    done = on("h200").spawn("run", "--time", "1.5s", "sh", "-c", stubborn)
    assert (done.returncode, done.stdout) == (124, "saved\n")
    assert done.stderr.index("warning: the job's time") < done.stderr.index("ending the job")
    assert not leases(on("h200")).held


def test_an_idle_job_is_warned_and_ended_beside_a_busy_one_that_stays(on, policy, start):
    policy("limits: {idle: 4s}\non-idle: end")
    yard = on("h200")
    job = ("run", "--soft", "--mem", "8G", "--sms", "25%", "gpuyard", "sim", "job")
    busy = start(yard.argv(*job, "narrow", "--duration", "200", "--print-rate"))
    busy.stdout.readline()
    idle = yard.spawn(*job, "idle", "--duration", "200")
    assert idle.returncode == 124
    assert idle.stderr.index("warning: the job has not used") < idle.stderr.index("ending it")
    busy.terminate()
    assert (busy.wait(60), "not used" in busy.stderr.read()) == (128 + signal.SIGTERM, False)


def test_on_idle_warn_ends_nothing_and_queue_shows_the_idle_time(on, policy, start):
    policy("limits: {idle: 1s}")
    yard = on("h200")
    run = start(yard.argv("run", *HOLD))
    assert any("has not used its GPU" in line for line in run.stderr)
    assert until(lambda: yard.json("queue")["holders"][0]["idle_s"] > 3)
    assert run.poll() is None


def test_unknown_activity_is_never_idle(on, policy, tmp_path):
    calls = ("nvmlDeviceGetUtilizationRates", "nvmlDeviceGetProcessUtilization")
    yard = on(node_file(tmp_path, "t4", faults=dict.fromkeys(calls, 3)))
    policy("limits: {idle: 4s}\non-idle: end")
    assert yard.spawn("run", "gpuyard", "sim", "job", "idle", "--duration", "8").returncode == 0


def test_queue_lists_holders_and_waiters_and_cancels_either(on, start):
    yard, began = on("h200"), time.time()
    holder = start(yard.argv("run", "--time", "1h", *HOLD))
    job = int(holder.stdout.readline().split()[0])
    waiters = []
    for _ in range(2):
        waiters.append(start(yard.argv("run", "--wait", "--mem", "8G", "true")))
        waiters[-1].stderr.readline()
    state = yard.json("queue")
    (held,) = state["holders"]
    assert (held["pid"], held["devices"], held["command"]) == (job, ["0"], "cat")
    assert began < held["since"] == pytest.approx(held["ends"] - 3600)
    assert [(w["position"], w["pid"]) for w in state["waiting"]] == [
        (1, waiters[0].pid),
        (2, waiters[1].pid),
    ]
    assert "a slice or GPU with 8.0 GiB" in yard("queue").stdout
    assert (
        f"Ahead in the queue: {held['user']} (pid {waiters[0].pid})"
        in yard("run", "true", code=1).stderr
    )
    yard("queue", "cancel", 1, code=2)
    yard("queue", "cancel", waiters[0].pid)
    yard("queue", "cancel", job)
    assert [run.wait(60) for run in (holder, *waiters)] == [143, -signal.SIGTERM, 0]


def test_only_its_user_or_root_cancels_a_job(on, start):
    require_root("a second user")
    yard = on("h200")
    job = start(yard.argv("run", *HOLD)).stdout.readline().split()[0]
    argv = [*AS_NOBODY, *yard.argv("queue", "cancel", job)]
    assert "Only they or root" in subprocess.run(argv, capture_output=True, text=True).stderr
    assert psutil.pid_exists(int(job))


def test_use_outside_a_lease_is_shown_as_that(on, start):
    yard = on("a30")
    yard("sim", "load", "3", "narrow")
    run = start(yard.argv("run", "sh", "-c", "gpuyard sim job narrow --duration 99; true"))
    assert any("job runs" in line for line in run.stderr)
    assert [row["device"] for row in yard.json("queue")["unleased"]] == ["3"]
    yard("queue", "cancel", run.pid)


def test_timeout_bounds_a_wait(on, start):
    yard = on("h200")
    start(yard.argv("run", *HOLD)).stdout.readline()
    assert "gave up after" in yard("run", "--timeout", "0.5s", "true", code=1).stderr
    assert "--timeout 10m" in yard("run", "--wait", "10m", "true", code=2).stderr


def test_a_detached_job_keeps_a_log_and_a_refusal_is_seen_at_once(on, tmp_path):
    yard = on("h200")
    pid = yard.spawn(
        "run", "--detach", "sh", "-c", "echo hello; sleep 99", cwd=tmp_path
    ).stdout.strip()
    until(lambda: "hello" in (tmp_path / f"gpuyard-{pid}.log").read_text())
    assert os.getsid(int(pid)) != os.getsid(0)
    refused = yard.spawn("run", "--detach", "true", cwd=tmp_path)
    assert (refused.returncode, "leased to" in refused.stderr) == (1, True)
    assert len(list(tmp_path.glob("*.log"))) == 1
    yard("queue", "cancel", pid)
    assert not leases(yard).held


def test_a_detached_job_leaves_an_earlier_log_of_its_pid_alone(tmp_path):
    script = f"echo old > gpuyard-$$.log; exec python -c '{WITHOUT_A_NEW_PID}'"
    subprocess.run(["sh", "-c", script], cwd=tmp_path, check=True)
    assert sorted(log.read_text() for log in tmp_path.glob("*.log")) == [
        "gpuyard: the job: a.py\nnew\n",
        "old\n",
    ]


def test_a_daemonized_job_is_cancelled_by_gpuyard_s_pid_and_not_by_an_ancestor_s(on, start):
    yard = on("h200")
    run = start(yard.argv("run", "sh", "-c", "setsid sleep 99 > /dev/null 2>&1 &"))
    run.wait(60)
    yard("queue", "cancel", psutil.Process(holders(yard)[0].keeper).parents()[1].pid, code=2)
    yard("queue", "cancel", run.pid)
    assert not leases(yard).held


def test_no_command_opens_a_shell_on_the_device(on):
    assert on("h200").spawn("run", input="echo $GPUYARD_DEVICE").stdout == "0\n"


@pytest.mark.parametrize("victim", [0, 1], ids=["keeper", "deputy"])
def test_a_daemonized_job_is_shown_by_a_live_pid_and_survives_a_keeper(on, victim):
    yard = on("h200")
    yard.spawn("run", "sh", "-c", "setsid sleep 99 > /dev/null 2>&1 &")
    worker = psutil.Process(
        until(lambda: holders(yard)[0].command == "sleep 99" and holders(yard)[0].pid)
    )
    killed = worker.parents()[victim]
    killed.kill()
    until(lambda: not killed.is_running() or killed.status() == psutil.STATUS_ZOMBIE)
    until(lambda: [holder.pid for holder in holders(yard)] == [worker.pid], 10)
    worker.kill()
    until(lambda: not leases(yard).held)


def test_a_stopped_gpuyard_keeps_no_dead_job_s_lease(on, start):
    yard = on("h200")
    run = start(yard.argv("run", *HOLD))
    run.stdout.readline()
    until(lambda: holders(yard)[0].pid != run.pid)
    time.sleep(0.5)
    run.send_signal(signal.SIGSTOP)
    run.stdin.close()
    until(lambda: not leases(yard).held, 20)
    run.send_signal(signal.SIGCONT)
    assert run.wait(60) == 0


def test_a_nested_run_does_not_wait_on_its_parent(on):
    done = on("h200").spawn("run", "gpuyard", "run", "--wait", "true")
    assert (done.returncode, "no wait could end" in done.stderr) == (1, True)
    free = ("env", "-u", "CUDA_VISIBLE_DEVICES", "gpuyard", "run", "--wait", "true")
    assert on("a30").spawn("run", *free).returncode == 0


def test_an_old_tmux_server_is_warned_of(on, need, tmp_path):
    tmux = (need("tmux"), "-S", str(tmp_path / "s"))
    subprocess.run([*tmux, "new", "-d", "sleep 99"], check=True)
    try:
        assert "outside the lease" in on("h200").spawn("run", *tmux, "new", "-d", "true").stderr
    finally:
        subprocess.run([*tmux, "kill-server"], check=True)


def test_a_waiter_for_gpu_0_does_not_block_gpu_20():
    first, far = (Device(Gpu(index=number, minor=number)) for number in (0, 20))
    with open_node("h200") as node, ticket(node.host, WaitRequest(uid=0)) as place:
        place.want([first], "a GPU")
        (waiter,) = read_leases(node.host).queue
    assert (waiter.waits_for(first), waiter.waits_for(far)) == (True, False)


def test_create_advises_no_wait_that_cannot_end(on, tmp_path):
    said = on(node_file(tmp_path, sliced("h100", "7g@0")))(
        "run", "--create", "--wait", "--mem", "1G", "true", code=1
    ).stderr
    assert "waiting would not help" in said


def test_a_job_queues_for_a_layout_that_is_yet_to_come(on, start):
    yard = on("h200")
    run = start(yard.argv("run", "--wait", "--profile", "3g", "printenv", "GPUYARD_DEVICE"))
    assert "Waiting" in run.stderr.readline()
    yard("mig", "enable")
    yard("mig", "create", "3g")
    assert run.communicate(timeout=60)[0] == "0:0\n"


def test_jobs_and_waiters_from_before_an_upgrade_keep_their_devices(on, start):
    """Their names, spelt out as the release writes them. None of them listens."""

    def note(nonce, **fields):
        text = urlsafe_b64encode(json.dumps(fields).encode()).decode()
        return [f"note/{nonce}/{at // 48}/{text[at : at + 48]}" for at in range(0, len(text), 48)]

    yard, pid = on("a30"), os.getpid()
    with open_node("a30") as node:
        whole, shared, wanted, free = usable_devices(node.gpus())
        prefix = f"\0gpuyard/1/{blake2b(node.host.identity.encode(), digest_size=6).hexdigest()}/"
        key, me = lease_keys(whole)[0], f"{os.getuid()}/{pid}"
        names = [key, f"{key}/{me}/0/0a1b2c3d_0000000000001"]
        names += note("0a1b2c3d_0000000000001", since=1.0, keeper=pid, starter=pid)
        names += [f"{lease_keys(shared)[0]}/{me}/{20 << 30}/1a1b2c3d_0000000000001"]
        names += note("1a1b2c3d_0000000000001", since=1.0, soft=True, sms=8)
        names += [f"queue/1/{pid}/10000", *note(f"1{pid:x}", uid=0, since=1.0, devices="10000")]
        sockets = [socket.socket(socket.AF_UNIX) for _ in names]
        for bound, name in zip(sockets, names, strict=True):
            bound.bind(prefix + name)
        for device, why in ((whole, "leased to"), (shared, "20.0 GiB and 8"), (wanted, "promised")):
            assert why in yard("run", "--device", device.label, "true", code=1).stderr
        waiter = start(yard.argv("run", "--wait", "--device", whole.label, "true"))
        assert "Waiting" in waiter.stderr.readline()
        with take(node.host, [free]):
            ours = {name for name in bound_names(node.host) if name.startswith(lease_keys(free)[0])}
        assert {name.rpartition("/0/")[0] or name for name in ours} == {
            lease_keys(free)[0],
            f"{lease_keys(free)[0]}/{me}",
        }
        for bound in sockets:
            bound.close()
        assert waiter.wait(8) == 0
