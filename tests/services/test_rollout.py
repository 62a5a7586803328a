"""`up` makes the node match the file, whatever becomes of `up` itself."""

import json
import os
import pty
import re
import signal
import socket
import subprocess
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import pytest

from gpuyard.host.process_tree import with_variable
from tests.jobs import HOLD, holders, leases, on_the_gpus
from tests.nodes import node_file, recording
from tests.servers import status_of, until
from tests.services.conftest import SERVER

SLEEPER = {"memory": "1G", "command": ["sleep", "300"]}
MANUAL = Path(__file__).parents[2] / "docs/serving.md"


def processes_of(tmp_path):
    """Replicas, and the forks of `up` that keep them."""
    every = psutil.process_iter(["cmdline"])
    keepers = [p for p in every if re.search(f"gpuyard.*{tmp_path}", str(p.info["cmdline"]))]
    return [*with_variable("GPUYARD_REPLICAS", str(tmp_path)), *keepers]


@pytest.fixture
def nginx(need, start, tmp_path):
    """With the manual's configuration, in front of four replicas. Gives its URL."""

    def begin(port):
        block = re.search(r"(?s)```nginx\n(.*?)```", MANUAL.read_text())[1]
        block = re.sub(r":80(0[0-3]|80)\b", lambda m: f":{port + min(int(m[1]), 9)}", block)
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        paths = "".join(f"{kind}_temp_path {kind};" for kind in kinds)
        top = "daemon off; master_process off; pid nginx.pid; error_log nginx.log; events {}"
        (tmp_path / "nginx.conf").write_text(f"{top} http {{ access_log off; {paths} {block} }}")
        start([need("nginx"), "-p", tmp_path, "-e", "nginx.log", "-c", "nginx.conf"])
        until(lambda: status_of(f"http://127.0.0.1:{port + 9}/") == 200)
        return f"http://127.0.0.1:{port + 9}/"

    return begin


def test_a_rollout_behind_nginx_fails_no_request_and_down_leaves_nothing(site, nginx, tmp_path):
    here = site()

    def version(text):
        env = {"VERSION": text, "LOADING_S": "0.5"}
        return here.write(chat=here.server(replicas=4, env=env, ready="/health"))

    version("old").up()
    url, answers, fewest, done = nginx(here.port), [], [], threading.Event()

    def ask():
        with httpx.Client() as client:
            while not done.is_set():
                response = client.post(url, content=b"hello")
                answers.append((response.status_code, response.text))

    def count():
        while not done.wait(0.02):
            fewest.append(sum(one.phase == "ready" for one in holders(here.yard)))

    threads = [threading.Thread(target=work) for work in (ask, ask, ask, count)]
    for thread in threads:
        thread.start()
    try:
        version("new").up()
    finally:
        done.set()
        for thread in threads:
            thread.join()
    assert set(answers) == {(200, "old"), (200, "new")}
    assert min(fewest) == 3
    assert [here.get(number) for number in range(4)] == ["new"] * 4
    assert "Stopped 4 replicas" in here.run("down").stderr
    assert (leases(here.yard).held, on_the_gpus(here.yard), processes_of(tmp_path)) == ({}, [], [])


def test_only_what_differs_is_touched_and_a_dry_run_shows_just_that(site):
    here = site()
    here.write(a=SLEEPER | {"replicas": 3}, b=SLEEPER, c=SLEEPER, gone=SLEEPER).up()
    before = here.jobs()
    longer = {"memory": "2G", "command": ["sleep", "301"]}
    here.write(
        a=SLEEPER | {"replicas": 2}, b=longer, c=SLEEPER | {"restart": "on-failure"}, d=SLEEPER
    )
    shown = json.loads(here.run("up", "--soft", "--dry-run", "--json").stdout)
    assert [(one["name"], one["action"], one["changed"]) for one in shown["replicas"]] == [
        ("d", "start", []),
        ("b", "replace", ["command", "memory"]),
    ]
    assert shown["stop"] == [{"name": "a", "replica": 2}, {"name": "gone", "replica": 0}]
    assert "for a change of command, memory: b/0" in here.run("up", "--soft", "--dry-run").stdout
    assert here.jobs() == before
    here.up()
    after = here.replicas()
    assert {name: one.job == before.get(name) for name, one in after.items()} == {
        "a/0": True,
        "a/1": True,
        "b/0": False,
        "c/0": True,
        "d/0": False,
    }
    assert (after["b/0"].command, after["b/0"].memory_bytes >> 30) == ("sleep 301", 2)
    assert "Every replica runs already" in here.up().stderr


def test_a_variable_from_the_environment_or_a_file_is_a_change_and_stays_private(site, monkeypatch):
    here = site()
    monkeypatch.setenv("TOKEN", "sesame")
    (here.file.parent / ".env").write_text("OTHER_KEY=first\n")
    here.write(a=here.server(env={"VERSION": "${TOKEN}"}, **{"env-file": ".env"})).up()
    assert here.get() == "sesame"
    monkeypatch.setenv("TOKEN", "barley")
    here.up()
    assert here.get() == "barley"
    (here.file.parent / ".env").write_text("OTHER_KEY=second\n")
    shown = here.run("up", "--soft", "--dry-run", "--json").stdout
    assert json.loads(shown)["replicas"][0]["changed"] == ["env"]
    assert "second" not in shown + repr(holders(here.yard))
    monkeypatch.delenv("TOKEN")
    assert "${TOKEN} from the environment" in here.up(code=2).stderr
    assert here.get() == "barley"
    here.run("down")


def test_two_files_never_touch_each_other_unless_they_have_one_name(site):
    one, other = site(folder="one"), site(folder="other")
    one.write(a=SLEEPER).up()
    other.write(a=SLEEPER).up()
    assert len(holders(one.yard)) == 2
    assert "several files" in one.yard("queue", "cancel", "a/0", code=2).stderr
    (kept,) = set(holders(one.yard)) - {min(holders(one.yard), key=lambda h: h.since)}
    one.run("down")
    assert [holder.job for holder in holders(one.yard)] == [kept.job]
    assert "change of name: a/0" in other.write("shop", a=SLEEPER).up().stdout
    assert "change of folder: a/0" in one.write("shop", a=SLEEPER).up().stdout
    assert len(holders(one.yard)) == 1
    one.file.unlink()
    assert "Stopped 1 replica" in one.run("down").stderr


def test_a_replacement_that_fails_stops_the_rollout_each_time_and_says_what_runs(site):
    here = site()
    here.write(chat=here.server(replicas=3)).up()
    before = here.jobs()
    broken = {"command": ["sh", "-c", "echo no such model; exit 3"], "restart": "no"}
    for _ in range(2):
        said = here.write(chat=here.server(replicas=3, **broken)).up(code=1).stderr
        assert "chat/0 exited with 3" in said and "no such model" in said
        assert "Not running: chat/0. Running as before: chat/1, chat/2." in said
        assert here.jobs() == {name: before[name] for name in ("chat/1", "chat/2")}
    here.write(chat=here.server(replicas=3)).up()
    assert here.jobs()["chat/1"] == before["chat/1"] and len(here.jobs()) == 3


@pytest.mark.parametrize("command", [["true"], ["sleep", "300"]], ids=["ends", "never listens"])
def test_a_replacement_that_never_serves_takes_no_second_replica_away(site, command):
    here = site()
    here.write(chat=here.server(replicas=2)).up()
    kept = here.jobs()["chat/1"]
    for _ in range(2):
        here.write(chat=here.server(replicas=2, command=command)).up("--timeout", "1s", code=1)
        assert here.jobs()["chat/1"] == kept


def test_a_port_that_is_taken_changes_nothing_and_the_file_s_own_are_freed_in_order(site):
    here = site()
    here.write(chat=here.server(replicas=2)).up()
    before = here.jobs()
    with socket.create_server(("127.0.0.1", here.port + 2)):
        here.write(chat=here.server(offset=1, replicas=2))
        assert f"port {here.port + 2} is taken" in here.up(code=1).stderr
        assert here.jobs() == before
    assert re.findall("Replacing (.*).", here.up().stderr) == ["chat/1", "chat/0"]


def test_a_server_is_found_at_an_address_of_its_own(site):
    here = site()
    with socket.create_server(("127.0.0.3", here.port)):
        here.write(a=here.server(env={"ADDRESS": "127.0.0.2", "LOADING_S": "1"}, ready="/")).up()
    assert status_of(f"http://127.0.0.2:{here.port}/") == 200


@pytest.mark.parametrize("flags", [(), ("--soft",)], ids=["whole", "soft"])
def test_a_job_that_waits_gets_the_gpu_neither_in_a_rollout_nor_in_a_restart(site, start, flags):
    here = site()
    size = {"memory": "100G"}
    here.write(chat=here.server(**size)).run("up", "--detach", *flags)
    waiter = start(here.yard.argv("run", "--gpus", 1, "--wait", *HOLD))
    until(lambda: leases(here.yard).queue)
    here.write(chat=here.server(**size, env={"VERSION": "new"})).run("up", "--detach", *flags)
    before = here.replicas()["chat/0"]
    os.kill(before.pid, signal.SIGKILL)
    until(lambda: (one := here.replicas()["chat/0"]).restarts == 1 and one.phase == "ready")
    assert (here.get(), here.jobs()) == ("new", {"chat/0": before.job})
    assert len(holders(here.yard)) == 1
    here.run("down")
    assert waiter.stdout.readline()


def test_a_replica_that_grows_gets_a_new_mig_slice_and_its_neighbour_stays(site):
    here = site("h200")
    here.write(a=SLEEPER | {"memory": "60G"}, b=SLEEPER).run("up", "--detach")
    kept = here.jobs()["a/0"]
    here.write(a=SLEEPER | {"memory": "60G"}, b=SLEEPER | {"memory": "60G"})
    assert "create" in here.run("up", "--dry-run").stdout
    here.run("up", "--detach")
    instances = here.yard.json("mig", "list")["gpus"][0]["instances"]
    assert [one["profile"].partition(".")[2] for one in instances] == ["71gb"] * 2
    assert here.jobs()["a/0"] == kept and len(here.jobs()) == 2


def test_one_shrinks_before_another_grows_and_what_cannot_fit_changes_nothing(site):
    here = site()

    def sizes(a, b):
        return here.write(a=SLEEPER | {"memory": a}, b=SLEEPER | {"memory": b})

    sizes("20G", "100G").up()
    before = here.jobs()
    assert "do not fit" in sizes("100G", "100G").up(code=1).stderr
    assert here.jobs() == before
    assert re.findall("Replacing (.*).", sizes("100G", "20G").up().stderr) == ["b/0", "a/0"]


def test_a_forgotten_soft_replaces_nothing(site):
    here = site()
    here.write(a=SLEEPER).up()
    before = here.jobs()
    assert "Every replica runs already" in here.run("up").stderr
    here.write(a=SLEEPER | {"env": {"A": "1"}})
    assert "was started with --soft" in here.run("up", code=2).stderr
    assert here.jobs() == before


@pytest.mark.parametrize("victims", ["up", "up and its forks"])
def test_up_killed_at_any_moment_and_run_again_gives_exactly_the_file(
    site, start, tmp_path, victims
):
    here = site()
    for round_, after_s in enumerate((0.0, 0.03, 0.1, 0.2, 0.4, 0.8)):
        count, env = 2 + round_ % 2, {"VERSION": str(round_)}
        here.write(chat=here.server(replicas=count, env=env))
        up = start(
            here.yard.argv("up", here.file, "--soft"), env=os.environ | {"PYTHONUNBUFFERED": "1"}
        )
        assert any(line.startswith("To ") for line in up.stdout)
        time.sleep(after_s)
        forks = []
        for process in processes_of(tmp_path) if victims != "up" else ():
            with suppress(psutil.NoSuchProcess):
                forks += [process] if process.name().startswith("gpuy") else []
        up.kill()
        for process in forks:
            subprocess.run(["kill", "-9", str(process.pid)], capture_output=True)
        here.up()
        assert sorted(f"{h.workload}/{h.replica}" for h in holders(here.yard)) == [
            f"chat/{number}" for number in range(count)
        ]
        assert [here.get(number) for number in range(count)] == [str(round_)] * count
        assert len(with_variable("GPUYARD_REPLICAS", str(tmp_path))) == count
    here.run("down")
    assert not with_variable("GPUYARD_REPLICAS", str(tmp_path))


def test_two_ups_at_once_start_each_replica_once(site, start):
    here = site()
    here.write(chat=here.server(replicas=4))
    ups = [start(here.yard.argv("up", here.file, "--soft", "--detach")) for _ in range(2)]
    assert [up.wait(90) for up in ups] == [0, 0]
    assert [one.phase for one in holders(here.yard)] == ["ready"] * 4


def test_a_stalled_reader_holds_up_no_replica_and_no_sigterm(site, start, tmp_path):
    here = site()
    chatty = ["sh", "-c", "yes | head -c 20000000; touch done; exec sleep 300"]
    here.write(a=SLEEPER | {"command": chatty})
    up = start(here.yard.argv("up", here.file, "--soft"), stderr=subprocess.STDOUT)
    until((tmp_path / "done").exists)
    logs = list(tmp_path.glob("state/replicas-*/*/a-0.log*"))
    assert sum(log.stat().st_size for log in logs) <= 8 << 20
    assert {log.stat().st_mode & 0o777 for log in logs} == {0o600}
    up.terminate()
    assert (up.wait(60), holders(here.yard)) == (0, [])


def test_replicas_outlast_the_terminal_and_down_ends_an_up_in_the_foreground(site, start):
    here = site()
    here.write(a=here.server())
    ours, theirs = pty.openpty()
    streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
    up = start(["setsid", "--ctty", *here.yard.argv("up", here.file, "--soft")], **streams)
    until(lambda: [one for one in holders(here.yard) if one.phase == "ready"])
    os.close(theirs), os.close(ours)
    assert up.wait(60) == -signal.SIGHUP
    assert here.get() == ""
    here.write(a=here.server(), b=SLEEPER)
    second = start(here.yard.argv("up", here.file, "--soft"))
    assert any("Started 1 replica" in line for line in second.stderr)
    here.run("down")
    assert (second.wait(60), holders(here.yard)) == (0, [])


def test_logs_shows_one_or_all_and_follows(site, start):
    here = site()
    talk = SLEEPER | {"command": ["sh", "-c", "echo one; echo two {replica} >&2; exec sleep 300"]}
    here.write(a=talk | {"replicas": 2}, b=talk)
    assert "started nothing" in here.run("logs", code=1).stderr
    here.up()
    assert here.run("logs", "a", "--tail", "1").stdout == "a/0 | two 0\na/1 | two 1\n"
    assert "b/0 | one\n" in here.run("logs").stdout
    assert "These have: a/0, a/1, b/0" in here.run("logs", "c", code=2).stderr
    follower = start(here.yard.argv("logs", here.file, "a/1", "--follow"))
    assert any("two 1" in line for line in follower.stdout)
    assert "Ended a/0, a/1" in here.yard("queue", "cancel", "a").stdout
    assert any("a/1 | gpuyard: stopped" in line for line in follower.stdout)
    here.file.write_text("version: [")
    assert "Stopped 1 replica" in here.run("down").stderr


def test_later_jobs_keep_a_replica_within_its_max_slowdown(site, start, tmp_path):
    node = node_file(tmp_path, "h200", "h200", "h200")
    here, other = site(node), site(node, "other")
    recording(tmp_path / "busy.jsonl", ["narrow"] * 9)
    here.write(chat={"recording": "busy.jsonl", "command": ["sleep", "300"]}).up()
    other.write(chat=SLEEPER).up()
    assert Counter(one["devices"][0] for one in here.yard.json("queue")["holders"]) == {
        "0": 1,
        "1": 1,
    }
    for kind in ("--soft", "--share"):
        job = ("run", kind, "--mem", "1G", "--dry-run")
        assert "GPUYARD_DEVICE=1" in here.yard(*job, "true").stdout
        assert "past its max-slowdown" in here.yard(*job, "--device", 0, "true", code=1).stderr
    here.write(chat={"recording": "busy.jsonl", "command": ["sleep", "301"]}).up()
    assert "max-slowdown" in here.yard(*job, "--device", 0, "true", code=1).stderr


def test_a_replacement_that_would_not_be_let_in_stops_nothing_or_goes_elsewhere(site, policy):
    here = site("dgx-h100")

    def version(number):
        return here.write(a={"gpus": 1, "replicas": 2, "command": ["sleep", f"30{number}"]})

    version(0).up()
    before = here.jobs()
    policy("limits: {gpus: 1}")
    assert "quota" in version(1).up(code=1).stderr
    assert here.jobs() == before
    policy("limits: {gpus: 8}")
    here.yard("sim", "xid", 0, 95)
    here.yard("sim", "load", 1, "idle")
    here.up()
    assert {one["devices"][0] for one in here.yard.json("queue")["holders"]} == {"2", "3"}


def test_a_renamed_workload_keeps_the_gpu_and_new_ones_leave_promised_gpus(site, start, tmp_path):
    here, whole = site(node_file(tmp_path, *["h200"] * 3)), {"gpus": 1, "command": ["sleep", "300"]}
    here.write(old=whole).up()
    start(here.yard.argv("run", "--device", "0,1", "--wait", *HOLD))
    until(lambda: leases(here.yard).queue)
    here.write(new=whole | {"replicas": 2}).up()
    assert {one["devices"][0] for one in here.yard.json("queue")["holders"]} == {"0", "2"}
    assert sorted(here.jobs()) == ["new/0", "new/1"]


def test_down_knows_a_named_file_whose_name_is_misspelt(site):
    here = site()
    here.write("shop", a=SLEEPER).up()
    here.file.write_text(here.file.read_text().replace('"name": "shop"', '"nmae": "shop"'))
    assert "Stopped 1 replica" in here.run("down").stderr


def test_a_slow_reader_gets_every_line_in_order(site, start):
    here = site()
    here.write(a=SLEEPER | {"command": ["seq", "60000"]})
    up = start(here.yard.argv("up", here.file, "--soft"))
    until(lambda: "exited with 0" in here.yard("logs", here.file, "-n", 1, code=None).stdout)
    numbers = re.findall(r"(?m)^a/0 \| (\d+)$", up.stdout.read())
    assert numbers == [str(number) for number in range(1, 60001)]


def test_a_version_that_fails_once_it_is_ready_never_takes_the_last_good_replica(site):
    here = site()
    here.write(a=here.server(replicas=3)).up()
    kept = here.jobs()["a/2"]
    listens = "grep -q :$(printf %04X {port}).00000000: /proc/net/tcp"
    brief = ["sh", "-c", f'"$@" & until {listens}; do sleep .05; done; sleep .6; exit 1']
    here.write(a=here.server(replicas=3, command=[*brief, "sh", *SERVER]))
    for _ in range(2):
        assert "The rollout has stopped" in here.up(code=1).stderr
        assert here.jobs()["a/2"] == kept


def test_a_rollout_changes_only_the_gpus_that_it_showed_and_loses_none_to_a_waiter(site, start):
    here = site("dgx-h100")

    def sizes(memory, replicas, gpus):
        wide = {"gpus": gpus, "command": ["sleep", "300"]}
        return here.write(a=SLEEPER | {"memory": memory, "replicas": replicas}, big=wide)

    sizes("8G", 9, 2).run("up", "--detach")
    shown = json.loads(sizes("30G", 6, 4).run("up", "--dry-run", "--json").stdout)["steps"]
    start(here.yard.argv("run", "--device", "0:0", "--wait", *HOLD))
    until(lambda: leases(here.yard).queue)
    here.run("up", "--detach")
    partitioned = {
        gpu["index"] for gpu in here.yard.json("mig", "list")["gpus"] if gpu["instances"]
    }
    assert partitioned == {step["gpu"] for step in shown}
    assert len(here.jobs()) == 7


def test_finished_work_in_the_background_runs_again_only_after_a_change_or_down(site, tmp_path):
    here, runs = site(), []
    train = {"memory": "1G", "background": True, "command": ["sh", "-c", "echo >> runs"]}
    for step in ("up", "up", "change", "down", "up"):
        train |= {"env": {"A": "1"}} if step == "change" else {}
        here.write(train=train).run(*(["down"] if step == "down" else ["up", "--soft"]))
        runs.append(len((tmp_path / "runs").read_text()))
    assert runs == [1, 1, 2, 2, 3]


def test_down_passes_an_up_that_is_stopped(site, start):
    here = site()
    here.write(a=SLEEPER | {"replicas": 3}).up()
    here.write(a=SLEEPER | {"replicas": 3, "env": {"A": "1"}})
    up = start(here.yard.argv("up", here.file, "--soft", "--detach"))
    assert any("Replacing" in line for line in up.stderr)
    up.send_signal(signal.SIGSTOP)
    assert "Continue it with `fg`" in here.up(code=1).stderr
    here.run("down")
    assert here.jobs() == {}
