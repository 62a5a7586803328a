"""`run --workload` and `up`, on the simulator."""

import json
import random
import re
import signal
from collections import Counter

import pytest

from gpuyard.backend import open_node
from gpuyard.fitting.project import project_of
from gpuyard.fitting.workflow import read_inputs
from gpuyard.host.leases import take, ticket
from gpuyard.model.device_name import find_devices
from gpuyard.model.gpu import usable_devices
from gpuyard.model.lease import Terms, WaitRequest
from gpuyard.services.replica import claim_replica, planned_place
from tests.jobs import holders, leases, on_the_gpus
from tests.nodes import node_file, recording, workloads_file

SERVE = [
    "sh",
    "-c",
    "echo $GPUYARD_WORKLOAD $GPUYARD_REPLICA {port} $GPUYARD_DEVICE; exec sleep 300",
]


def mixed(folder):
    """The busy job has little memory, so memory alone would give it too small a slice."""
    recording(folder / "busy.jsonl", ["narrow"] * 9)
    return workloads_file(
        folder,
        small={"memory": "3G", "replicas": 5, "command": SERVE, "port": 8000},
        busy={"recording": "busy.jsonl", "replicas": 2, "command": SERVE, "port": 8100},
        large={"memory": "20G", "replicas": 2, "command": SERVE, "port": 8200},
        twin={"memory": "3G", "command": SERVE, "port": 8300},
        wide={"gpus": 2, "command": SERVE, "port": 8400},
    )


def applied(yard, file):
    plan = yard.json("fit", file)
    file.with_name("mig.json").write_text(json.dumps(plan["config"]))
    yard("mig", "apply", "-f", file.with_name("mig.json"))
    return {f"{one['name']}/{one['replica']}": one["profile"] for one in plan["assignments"]}


def profiles(yard):
    listed = yard.json("mig", "list")["gpus"]
    names = {f"{g['index']}:{i['index']}": i["profile"] for g in listed for i in g["instances"]}
    held = yard.json("queue")["holders"]
    return {f"{h['workload']}/{h['replica']}": names.get(h["devices"][0]) for h in held}


@pytest.fixture
def up(start):
    started = []

    def begin(yard, *arguments, replicas):
        started.append(process := start(yard.argv("up", *arguments)))
        lines = []
        while len(lines) < replicas:
            line = process.stdout.readline()
            assert line, process.stderr.read()
            lines += [line] if " | " in line and line.split()[2] == line.split("/")[0] else []
        return process, lines

    yield begin
    for process in started:
        process.terminate()
        process.wait(60)


@pytest.mark.parametrize("seed", range(6))
def test_every_replica_lands_on_its_planned_profile_in_any_order(on, tmp_path, seed):
    yard, file = on(node_file(tmp_path, *["h200"] * 6)), mixed(tmp_path)
    planned = applied(yard, file)
    order = random.Random(seed).sample(sorted(planned), len(planned))
    with open_node(yard.sim) as node:
        held = []
        for name in order:
            place = planned_place(read_inputs(node, file), name, False, 0.05)
            devices = find_devices(",".join(one.device for one in place), node.gpus())
            terms = Terms(workload=place[0].workload.name, replica=place[0].replica)
            held.append(take(node.host, devices, terms))
    assert profiles(yard) == planned
    for lease in held:
        lease.release()


def test_replicas_started_at_once_are_each_counted_once_and_left_where_they_are(
    on, start, tmp_path
):
    yard, file = on(node_file(tmp_path, *["h200"] * 6)), mixed(tmp_path)
    assert "none is free" in yard("run", "--workload", f"{file}:busy", code=1).stderr
    planned, before = applied(yard, file), yard.json("fit", file)
    runs = [
        start(yard.argv("run", "--workload", f"{file}:{name.split('/')[0]}")) for name in planned
    ]
    try:
        lines = [run.stdout.readline().split() or pytest.fail(run.stderr.read()) for run in runs]
        assert sorted(line[2] for line in lines if line[0] == "small") == [
            f"800{n}" for n in range(5)
        ]
        assert profiles(yard) == planned
        again = yard.json("fit", file)
        assert all(one["running"] for one in again["assignments"])
        assert (again["gpus_used"], again["config"]) == (before["gpus_used"], before["config"])
        assert (
            "all 2 replicas of busy run already"
            in yard("run", "--workload", f"{file}:busy", code=1).stderr
        )
    finally:
        for run in runs:
            run.terminate()
        for run in runs:  # one that is killed before it has passed that on leaves its job
            run.wait(60)


@pytest.mark.parametrize("soft", [(), ("--soft",)], ids=["mig", "soft"])
def test_scaling_from_4_to_6_starts_two_and_disturbs_none(on, up, tmp_path, soft):
    yard = on("dgx-h100")
    keys = {"memory": "15G", "sms": 26, "command": SERVE, "port": 8000}
    first, _ = up(yard, workloads_file(tmp_path, chat=keys | {"replicas": 4}), *soft, replicas=4)
    before = {holder.job for holder in holders(yard)}
    file = workloads_file(tmp_path, chat=keys | {"replicas": 6})
    second, lines = up(yard, file, *soft, replicas=2)
    assert sorted(line.split()[:5] for line in lines) == [
        [f"chat/{n}", "|", "chat", str(n), f"800{n}"] for n in (4, 5)
    ]
    assert "Every replica runs already" in yard("up", file, *soft).stderr
    second.send_signal(signal.SIGINT)
    assert second.wait(60) == 0
    assert {holder.job for holder in holders(yard)} == before
    first.terminate()
    assert (first.wait(60), leases(yard).held) == (0, {})
    assert not on_the_gpus(yard)


def test_up_puts_a_mixed_plan_on_its_profiles_and_leaves_other_gpus_alone(on, up, tmp_path):
    yard, file = on(node_file(tmp_path, *["h200"] * 6)), mixed(tmp_path)
    planned = Counter(
        (one["name"], one["profile"]) for one in yard.json("fit", file)["assignments"]
    )
    shown = yard("up", "--dry-run", file).stdout
    assert "create" in shown
    assert "small/4 on a 1g" in shown
    assert not any(gpu["instances"] for gpu in yard.json("mig", "list")["gpus"])
    up(yard, file, replicas=11)
    assert set(planned) == {(name.split("/")[0], kind) for name, kind in profiles(yard).items()}


def test_a_replica_that_ends_is_reported_and_the_others_go_on(on, tmp_path):
    done = {"memory": "1G", "command": ["sh", "-c", "printf last; exit 3"], "restart": "no"}
    slow = {"memory": "1G", "command": ["sh", "-c", "sleep 2; pwd"]}
    ran = on("h200").spawn("up", "--soft", workloads_file(tmp_path, a=done, b=slow))
    assert (ran.returncode, "a/0 exited with 3" in ran.stderr) == (1, True)
    assert {"a/0 | last", f"b/0 | {tmp_path}"} <= set(ran.stdout.splitlines())


def test_a_plan_over_the_quota_is_refused_before_any_change(on, tmp_path, policy):
    policy("limits: {gpus: 2}")
    yard, server = on("a30"), {"memory": "4GiB", "command": ["true"]}
    file = workloads_file(tmp_path, a=server | {"replicas": 9})
    assert "count as 2.25 GPUs" in yard("up", file, code=1).stderr
    assert not any(gpu["instances"] for gpu in yard.json("mig", "list")["gpus"])
    yard("up", "--dry-run", workloads_file(tmp_path, a=server | {"replicas": 8}))
    yard("up", "--dry-run", "--soft", workloads_file(tmp_path, a=server | {"replicas": 8}))


def test_a_replica_that_another_command_is_starting_is_left_to_it(on, tmp_path):
    file = workloads_file(tmp_path, a={"memory": "1G", "command": ["sleep", "3"], "replicas": 2})
    terms = Terms(project=project_of(file, None).id, workload="a", replica=1)
    with open_node("h200") as node, claim_replica(node.host, terms):
        ran = on("h200").spawn("up", "--soft", file)
    assert (ran.returncode, "Started 1 replica." in ran.stderr) == (0, True)


def test_a_replica_whose_device_has_just_been_taken_gets_no_advice_to_wait(on, tmp_path):
    file, yard = workloads_file(tmp_path, a={"gpus": 1, "command": ["true"]}), on("h200")
    with open_node("h200") as node, ticket(node.host, WaitRequest(uid=0)) as place:
        place.want(usable_devices(node.gpus()), "a GPU")
        ran = yard.spawn("up", file)
    assert re.search(r"(?s)do not fit.*promised to a job that waits", ran.stderr)
    assert (ran.returncode, "--wait" in ran.stderr) == (1, False)


def test_a_replica_can_make_a_session_of_its_own(on, tmp_path):
    server = {"memory": "1G", "command": ["python", "-c", "import os; os.setsid()"]}
    assert on("h200").spawn("up", "--soft", workloads_file(tmp_path, a=server)).returncode == 0


def test_a_replica_that_cannot_start_leaves_nothing_behind(on, tmp_path):
    yard, broken = on("h200"), tmp_path / "broken"
    good, bad = {"memory": "1G", "command": ["sleep", "300"], "replicas": 2}, {"memory": "1G"}
    file = workloads_file(tmp_path, good=good, bad=bad | {"command": ["./broken"]})
    assert "no program './broken'" in yard("up", file, code=1).stderr
    assert not yard.json("mig", "list")["gpus"][0]["instances"]
    broken.write_text("#!/none/such\n")
    broken.chmod(0o755)
    ran = yard.spawn("up", "--soft", file)
    assert (ran.returncode, "bad/0 could not start" in ran.stderr) == (1, True)
    assert not leases(yard).held
    assert not on_the_gpus(yard)
    assert "does not say how" in yard("up", workloads_file(tmp_path, a=bad), code=2).stderr


def test_a_replica_over_the_quota_is_refused_without_advice_to_wait(on, tmp_path, monkeypatch):
    (tmp_path / "policy").write_text("version: v1\nlimits: {gpus: 1}\n")
    monkeypatch.setenv("GPUYARD_POLICY", str(tmp_path / "policy"))
    yard = on("dgx-h100")
    file = workloads_file(tmp_path, a={"gpus": 1, "command": ["sleep", "300"], "replicas": 2})
    ran = yard.spawn("up", "--soft", file)
    said = ran.stdout + ran.stderr
    assert (ran.returncode, "your quota of 1" in said, "--wait" in said) == (1, True, False), said
    assert not leases(yard).held


def test_numbers_are_passed_only_where_they_select_the_device(on, tmp_path):
    yard = on(
        node_file(tmp_path, {"model": "h100", "instances": [{"profile": "1g", "start": 0}]}, "h100")
    )

    def visible(*flags):
        return json.loads(yard("run", "--dry-run", "--json", *flags, "true").stdout)["env"][
            "CUDA_VISIBLE_DEVICES"
        ]

    assert visible("--device", "1").startswith("GPU-")
    assert visible("--device", "1", "--numbers") == "1"
    assert "no number selects" in yard("run", "--device", "0:0", "--numbers", "true", code=1).stderr
