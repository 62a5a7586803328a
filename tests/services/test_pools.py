"""More models than fit: replicas with `park-after` share a room, and keep it from strangers."""

import os
import re
import signal
import sys
from pathlib import Path

import pytest

from gpuyard.model.caps import Caps
from gpuyard.model.gpu import Device, Gpu
from gpuyard.model.lease import Holder, Terms
from gpuyard.model.units import GIB
from gpuyard.run.parking.waking import Need, room_refusal
from gpuyard.run.request import Grant
from tests.nodes import workloads_file
from tests.run.keeping_jobs import set_host_memory
from tests.servers import until
from tests.services.conftest import SERVER

ROOT = Path(__file__).parents[2]
MODEL = {"memory": "60G", "park-after": "1m"}


def model(here, offset, after="0.5s", gib=60):
    env = {"GIB": str(gib), "VERSION": str(offset)}
    return here.server(offset, memory=f"{gib}G", env=env, ready="/", **{"park-after": after})


def states(here):
    return {name: holder.state for name, holder in here.replicas().items()}


def gpus_by_name(plan):
    return {f"{one['name']}/{one['replica']}": one["gpu"] for one in plan["assignments"]}


def test_models_take_turns_to_save_gpus_and_replicas_of_one_stay_apart(on, tmp_path):
    file = workloads_file(tmp_path, a=MODEL | {"replicas": 2}, b=MODEL, c=MODEL, d={"memory": "8G"})
    plan = on("dgx-h100").json("fit", "--soft", file)
    places = gpus_by_name(plan)
    assert plan["gpus_used"] == 2 and places["a/0"] != places["a/1"]
    assert any("they take turns" in note for note in plan["notes"])
    assert on("h100").json("fit", "--soft", file)["gpus_used"] == 1
    assert "As soft slices (--soft) they would fit" in on("h100")("fit", file, code=1).stderr


def test_turns_are_planned_only_as_far_as_the_host_allows_and_each_can_wake(on, tmp_path):
    file = workloads_file(tmp_path, a=MODEL, b=MODEL, c=MODEL)
    for node in ("h100", "dgx-h100"):
        set_host_memory(on(node), 150 << 10)
    assert on("dgx-h100").json("fit", "--soft", file)["gpus_used"] == 2
    assert "189.0 GiB of the host's memory" in on("h100")("fit", "--soft", file, code=1).stderr
    file = workloads_file(tmp_path, a=MODEL, b=MODEL, fixed={"memory": "15G"})
    assert "room to wake" in on("h100")("fit", "--soft", file, code=1).stderr


def test_all_answer_in_turn_and_their_room_goes_to_no_stranger(site):
    here = site("h100")
    here.write(**{name: model(here, offset) for offset, name in enumerate("abc")}).up()
    assert [here.get(offset) for offset in (0, 1, 2, 1, 0)] == ["0", "1", "2", "1", "0"]
    until(lambda: set(states(here).values()) == {"parked"})
    woke = {name: holder.woke for name, holder in here.replicas().items()}
    assert "Every replica runs already" in here.up().stderr
    for wish in (("--gpus", 1), ("--soft", "--mem", "1G"), ("--share", "--mem", "1G")):
        here.yard("run", *wish, "true", code=1)
    assert (
        "do not fit"
        in site("h100", "other").write(a=MODEL | {"command": ["true"]}).up(code=1).stderr
    )
    assert here.yard.spawn("run", "--background", "--mem", "30G", "true").returncode == 0
    assert {name: holder.woke for name, holder in here.replicas().items()} == woke


def test_a_model_that_is_killed_while_parked_comes_back_and_the_file_can_grow(site):
    here = site("h100")
    here.write(a=model(here, 0, "1h"), b=model(here, 1, "1h")).up()
    assert states(here) == {"a/0": "parked", "b/0": "running"}
    os.kill(here.replicas()["a/0"].pid, signal.SIGKILL)
    until(lambda: (one := here.replicas()["a/0"]).restarts and one.phase == "ready")
    more = {"c": model(here, 2, "1h"), "d": here.server(3)}
    here.write(a=model(here, 0, "1h"), b=model(here, 1, "1h") | {"ready": "/new"}, **more).up()
    assert [here.get(offset) for offset in range(4)] == ["0", "1", "2", ""]


def test_kept_room_counts_against_the_quota_unless_the_policy_takes_idle_room(site, policy):
    here = site("dgx-h100")
    job = ("run", "--gpus", 1, "--dry-run", "true")
    for limits, code in (("{gpus: 1}", 1), ("{gpus: 1, idle: 1h}\non-idle: park", 0)):
        policy(f"limits: {limits}")
        here.write(a=model(here, 0)).up()
        until(lambda: states(here) == {"a/0": "parked"})
        here.yard(*job, code=code)
        here.run("down")


@pytest.mark.parametrize(
    ("since", "gib", "wakes"), [(1, 30, True), (1, 45, False), (3, 20, True), (3, 30, False)]
)
def test_a_stranger_wakes_only_into_room_that_replicas_do_not_keep(since, gib, wakes):
    device = Device(Gpu(index=0, memory_bytes=80 * GIB, sm_count=132, processes=()))
    terms = {"uid": 7, "soft": True, "parks": True, "kept_bytes": GIB, "since": 2}
    pool = [
        Holder(job=f"{size}", memory_bytes=size * GIB, project="p", keeps_room=True, **terms)
        for size in (25, 20)
    ]
    need = Need(
        "own", 8, Grant((device,), Caps(gib * GIB), soft=True), 1, None, True, Terms(since=since)
    )
    beside = Holder(job="other", uid=8, soft=True, memory_bytes=10 * GIB)
    assert (room_refusal(need, [*pool, beside]) is None) == wakes


def test_the_guide_s_file_runs_with_stand_ins(site, tmp_path, monkeypatch):
    text = re.search(
        r"(?s)# workloads.yaml\n(.*?)```", (ROOT / "docs/guide-serving.md").read_text()
    )[1]
    assert text == (ROOT / "benchmarks/jobs/guide.yaml").read_text()
    here = site("h100")
    here.file.write_text(
        re.sub(r"800(\d)", lambda m: str(here.port + int(m[1])), text).replace("20s", "2s")
    )
    (tmp_path / "transformers").write_text(f'#!/bin/sh\nGIB=36 exec {" ".join(SERVER[:2])} "$4"\n')
    (tmp_path / "transformers").chmod(0o755)
    (tmp_path / "rank.py").symlink_to(SERVER[1])
    job = [
        sys.executable,
        "-m",
        "gpuyard",
        "sim",
        "job",
        "compute-bound",
        "--duration=1h",
        "--print-rate",
    ]
    (tmp_path / "train.py").write_text(f"import os; os.execv({job[0]!r}, {job})")
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    here.up()
    until(lambda: "steps/s" in here.run("logs", "train").stdout)
    assert [here.get(offset) for offset in (1, 2, 3)] == [""] * 3
    until(lambda: "to give way" in here.run("logs", "train").stdout)
    until(lambda: states(here)["train/0"] == "running")


WORKER = {"memory": "2G", "park-after": "1m", "sms": "45%"}
WORKER["command"] = ["gpuyard", "sim", "job", "narrow", "--mem", "1G", "--duration", "1h"]


@pytest.mark.parametrize("folder", [".", "other"], ids=["of their file", "of another"])
def test_replicas_that_work_in_turns_never_take_the_place_of_one_being_replaced(site, folder):
    pool, here = site(), site(folder=folder)
    beside = {"a": WORKER, "b": WORKER} if folder == "." else {}

    def version(number):
        return here.write(
            f={"memory": "1G", "sms": "40%", "command": ["sleep", f"30{number}"]}, **beside
        )

    version(0).up()
    if not beside:
        pool.write(a=WORKER, b=WORKER).up()
    for number in (1, 2):
        version(number).up()
        assert here.replicas()["f/0"].command == f"sleep 30{number}"


def test_a_new_replica_has_those_of_its_file_parked_that_work_in_its_room(site):
    here = site()
    here.write(a=WORKER, b=WORKER).up()
    until(lambda: all(one.working for one in here.replicas().values()))
    here.write(
        a=WORKER, b=WORKER, f={"memory": "1G", "sms": "40%", "command": ["sleep", "300"]}
    ).up()
    assert list(states(here).values()).count("running") == 2


def test_down_ends_an_up_that_starts_replicas_in_turn(site, start):
    here = site("h100")
    never_ready = MODEL | {"command": ["sleep", "300"], "port": here.port, "replicas": 3}
    up = start(here.yard.argv("up", here.write(a=never_ready).file, "--soft", "--detach"))
    until(here.replicas)
    here.run("down")
    assert (up.wait(60), here.replicas()) == (1, {})


def test_models_start_in_turn_also_where_another_job_has_made_their_room_small(site, tmp_path):
    site(folder="other").write(a={"memory": "50G", "command": ["sleep", "300"]}).up()
    here = site()
    logged = ["sh", "-c", 'echo began >> order; sleep 1; echo loaded >> order; exec "$@"', "sh"]
    models = {
        name: model(here, at) | {"command": [*logged, *SERVER]} for at, name in enumerate("ab")
    }
    assert "they take turns" in here.write(**models).up().stdout
    assert (tmp_path / "order").read_text().split() == ["began", "loaded"] * 2
