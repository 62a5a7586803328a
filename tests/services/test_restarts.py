"""A replica that ends is started again in its place, until it is given up."""

import os
import re
import select
import signal
import stat
from contextlib import closing
from itertools import pairwise
from pathlib import Path

import psutil
import pytest

from gpuyard.host import log
from gpuyard.host.caller import with_callers_files
from gpuyard.model.service import Endpoint
from gpuyard.run.keeping import readiness
from gpuyard.run.keeping.restarts import Run, Step, Tries, decide, started
from gpuyard.services.logs import LogReader, last_lines
from gpuyard.services.records import read_record
from tests.jobs import holders
from tests.sandbox import require_root
from tests.servers import until

PORT = Endpoint(80)
DEAD = Run(code=1, lives=False)


def pauses_until_given_up(state, ready_for_s=None):
    pauses, now = [], 0.0
    while len(pauses) < 20:
        if ready_for_s is not None:
            state, _ = decide(state, Run(answers=True), "on-failure", PORT, now)
            now += ready_for_s
        state, _ = decide(state, DEAD, "on-failure", PORT, now)
        if state.gave_up:
            break
        pauses.append(state.due - now)
        assert decide(state, DEAD, "on-failure", PORT, state.due - 0.01)[1] == []
        state, actions = decide(state, DEAD, "on-failure", PORT, now := state.due)
        assert actions == [Step.START]
    return pauses


@pytest.mark.parametrize(
    ("ready_for_s", "pauses"),
    [(None, [0.5, 1, 2, 4]), (59, [0.5, 1, 2, 4, 8, 16]), (60, [0.5] * 20)],
)
def test_the_pause_grows_until_it_is_given_up_or_has_been_steady(ready_for_s, pauses):
    assert pauses_until_given_up(Tries(0), ready_for_s) == pauses


@pytest.mark.parametrize(
    ("restart", "code", "phase"),
    [
        ("on-failure", 0, "over"),
        ("on-failure", 137, "pausing"),
        ("always", 0, "pausing"),
        ("no", 1, "over"),
    ],
)
def test_restart_says_which_ends_count(restart, code, phase):
    assert decide(Tries(0), Run(code, lives=False), restart, PORT, 5)[0].phase == phase


def test_a_probe_that_cannot_look_tries_again_and_says_nothing(monkeypatch):
    looks = []

    def failing():
        looks.append(None)
        raise OSError("too many open files")

    monkeypatch.setattr(readiness, "listeners", failing)
    with closing(readiness.Probe(PORT, ())) as probe:
        until(lambda: len(looks) > 1, 10)
        assert select.select([probe.socket], [], [], 0)[0] == []


def test_runs_that_end_well_are_never_given_up():
    state = Tries(0, "ready", failures=6, was_ready=True)
    assert decide(state, Run(0, lives=False), "always", None, 2)[0].failures == 1


def test_without_a_port_it_is_ready_after_a_second_and_with_one_only_by_its_answer():
    for endpoint, now, phase in (
        (None, 0.9, "starting"),
        (None, 1, "ready"),
        (PORT, 999, "starting"),
    ):
        assert decide(started(Tries(0), endpoint, 0), Run(), "no", endpoint, now)[0].phase == phase


def test_one_that_keeps_failing_is_given_up_and_shown_and_stops_no_other(site, tmp_path):
    here = site()
    failing = {
        "memory": "1G",
        "command": ["sh", "-c", "date +%s.%N >> starts; printf oops; exit 7"],
    }
    said = here.write(bad=failing, good=here.server()).up(code=1).stderr
    assert "bad/0 was given up" in said and "Ready: good/0" in said and "Started" not in said
    gaps = [b - a for a, b in pairwise(map(float, (tmp_path / "starts").read_text().split()))]
    assert all(gap >= least for gap, least in zip(gaps, (0.5, 1, 2, 4), strict=True))
    assert "| oops\nbad/0 | gpuyard: exited with 7. Given up" in here.run("logs", "bad").stdout
    (failed,) = here.yard.json("queue")["failed"]
    assert (failed["workload"], failed["exit_code"], list(here.jobs())) == ("bad", 7, ["good/0"])
    assert "the last start was given up" in here.run("up", "--soft", "--dry-run").stdout
    here.write(good=here.server()).up()
    assert here.yard.json("queue")["failed"] == []


def test_what_is_left_of_a_run_is_ended_before_the_next(site, tmp_path):
    here = site()
    script = "(trap '' TERM; exec sleep 300) & echo $! >> left; exec sleep 300"
    here.write(a={"memory": "1G", "command": ["sh", "-c", script]}).up()
    worker = psutil.Process(int((tmp_path / "left").read_text()))
    os.kill(here.replicas()["a/0"].pid, signal.SIGKILL)
    until(lambda: here.replicas()["a/0"].restarts)
    assert not worker.is_running()
    os.kill(int(until(lambda: (tmp_path / "left").read_text().split()[1:])[0]), signal.SIGKILL)


def test_a_deputy_goes_on_restarting_and_logging(site):
    here = site()
    here.write(a=here.server()).up()

    def kill_and_await(restarts):
        os.kill(here.replicas()["a/0"].pid, signal.SIGKILL)
        until(lambda: (one := here.replicas()["a/0"]).restarts == restarts and one.phase == "ready")

    kill_and_await(1)
    first = here.replicas()["a/0"]
    os.kill(first.keeper, signal.SIGKILL)
    until(lambda: (one := here.replicas()["a/0"]).keeper != first.keeper and one.phase == "ready")
    assert here.replicas()["a/0"].pid == first.pid
    kill_and_await(2)
    assert here.run("logs").stdout.count("| serving") == 3
    assert "Every replica runs already" in here.up().stderr


def unit_command(here, tmp_path):
    here.yard("fit", here.file, "--soft", "--emit", "systemd", "-o", tmp_path / "units")
    unit = (tmp_path / "units/gpuyard-a-0.service").read_text()
    return re.search("ExecStart=(.*)", unit)[1].split(), unit


def test_a_unit_s_replica_keeps_its_lease_and_up_and_down_leave_it(site, start, tmp_path):
    here = site()
    argv, _ = unit_command(here.write(a=here.server(ready="/health")), tmp_path)
    unit = start(argv)
    first = until(lambda: [one for one in holders(here.yard) if one.phase == "ready"])[0]
    os.kill(first.pid, signal.SIGKILL)
    until(lambda: (one := here.replicas()["a/0"]).restarts and one.phase == "ready")
    assert "started by systemd" in here.up().stdout
    assert "under systemd" in here.run("down", code=1).stderr
    assert here.jobs() == {"a/0": first.job}
    unit.terminate()
    assert (unit.wait(60), unit.stdout.read().count("serving"), holders(here.yard)) == (0, 2, [])


def test_a_unit_that_is_given_up_is_not_restarted_by_systemd(site, start, tmp_path):
    argv, unit = unit_command(site().write(a={"memory": "1G", "command": ["false"]}), tmp_path)
    assert f"RestartPreventExitStatus={start(argv).wait(60)} " in unit


def test_a_log_stays_bounded_and_a_reader_misses_no_line(tmp_path, monkeypatch):
    monkeypatch.setattr(log, "FILE_BYTES", 200_000)
    path, seen = tmp_path / "a.log", []
    reader = LogReader(path, from_now=True)
    text = "".join(f"line {number}\n" for number in range(100_000)).encode()
    for at in range(0, len(text), 50_001):
        log.append(path, text[at : at + 50_001])
        seen += reader.all_lines()
        assert all(one.stat().st_size <= 200_000 for one in tmp_path.iterdir())
    assert (seen, reader.close()) == (text.decode().splitlines(), [])
    kept = last_lines(path, None)
    assert len(kept) > 10_000 and kept == seen[-len(kept) :]


def test_under_sudo_files_are_made_as_the_caller(tmp_path, monkeypatch):
    require_root("acting as another user")
    monkeypatch.setenv("SUDO_UID", "65534"), monkeypatch.setenv("SUDO_GID", "65534")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(PermissionError):
        log.append(Path("a.log"), b"x")
    tmp_path.chmod(0o777)
    log.append(Path("a.log"), b"x")
    with with_callers_files():
        pass
    Path("own").touch()
    made = os.stat("a.log")
    assert (made.st_uid, stat.S_IMODE(made.st_mode), os.stat("own").st_uid) == (65534, 0o600, 0)


def test_a_stored_record_opens():
    record = read_record(Path(__file__).parents[1] / "stored/replica.json")
    assert (record.key, record.exit_code, record.has_failed) == (("chat", 1), 7, True)
