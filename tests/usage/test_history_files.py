"""The folder of `serve --record`: nothing in it is lost, doubled or given away."""

import os
import shutil
import subprocess
import time

import pytest

from benchmarks.made_up_history import device_info, write_file, write_history
from gpuyard.backend import open_node
from gpuyard.model.errors import GpuyardError
from gpuyard.usage import history_files
from gpuyard.usage.history_files import Batch, HistoryFiles
from gpuyard.usage.history_format import JobRun, Minute, Part
from tests.disks import fill, small_disk
from tests.exporter.serving import scrape, serving
from tests.jobs import holders
from tests.servers import until

MARCH = 1_740_830_400
DAY = 86400
SERVER = "/opt/bin/python -u /srv/serve.py --api-key sesame"


def minute(number):
    run = JobRun(id="a", kind="lease", user="u")
    line = Minute(
        device="0", time=MARCH + 60 * number, seconds=60, users=("u",), parts=(Part("a"),)
    )
    return Batch(line.time, 60, [(device_info("0"), line)], [run])


@pytest.fixture
def files():
    with open_node("h200") as node:
        yield lambda folder, said: HistoryFiles(folder, node.host, 30 * DAY, said.append)


@pytest.mark.parametrize(("keep", "error"), [("90", "has no unit"), ("12m", "1d or more")])
def test_a_keep_that_was_meant_as_days_or_months_removes_nothing(on, tmp_path, keep, error):
    old = tmp_path / "gpuyard-20200101T000000.000Z-h200.jsonl"
    old.touch()
    os.utime(old, (0, 0))
    assert error in on("h200")("serve", "--record", tmp_path, "--keep", keep, code=2).stderr
    assert old.exists()


def test_keep_without_a_folder_is_refused(on):
    assert "goes with --record" in on("h200")("serve", "--keep", "30d", code=2).stderr


def test_a_file_that_cannot_be_removed_stops_neither_recording_nor_pruning(on, tmp_path):
    folder = tmp_path / "history"
    old, stuck = (folder / f"gpuyard-2020010{day}T000000.000Z-h200.jsonl" for day in (1, 2))
    stuck.mkdir(parents=True)
    old.touch()
    for path in (old, stuck):
        os.utime(path, (0, 0))
    with serving(on("h200"), "--record", folder) as (url, _):
        until(lambda: [one.value for one in scrape(url, "gpuyard_history_stuck_files")] == [1])
    assert not old.exists()
    assert on(None).json("report", folder)["total"]["capacity_gpu_hours"] > 0


def test_the_hours_of_a_full_disk_are_written_once_there_is_room(on, files, tmp_path):
    with small_disk(tmp_path) as disk:
        history = files(disk / "history", said := [])
        history.add(minute(1))
        filler = fill(disk)
        for number in range(2, 181):
            history.add(minute(number))
        assert history.unwritten_s > 7200
        filler.unlink()
        history.add(None)
        history.close()
        report = on(None).json("report", disk / "history")
    assert (report["total"]["gpu_hours"], report["partial"]) == (3, False)
    assert ["No space" in line for line in said] == [True, False]


def test_hours_that_are_lost_show_in_the_count_the_exit_and_the_report(
    on, files, tmp_path, monkeypatch
):
    monkeypatch.setattr(history_files, "MOST_UNWRITTEN", 10)
    with small_disk(tmp_path) as disk:
        history = files(disk / "history", [])
        history.add(minute(1))
        filler = fill(disk)
        for number in range(2, 181):
            history.add(minute(number))
        filler.unlink()
        history.add(None)
        with pytest.raises(GpuyardError, match="The history lacks 2 h"):
            history.close()
        report = on(None).json("report", disk / "history")
    assert report["total"]["gpu_hours"] + history.lost_s / 3600 == pytest.approx(3)
    assert "has gaps of 2 h in all, of 3 h" in " ".join(report["notes"])
    assert "ends at 2025-03-0" in " ".join(report["notes"])


def test_a_full_disk_shows_in_the_metrics_and_fails_serve_at_its_end(on, start, tmp_path):
    with small_disk(tmp_path) as disk:
        fill(disk)
        server = start(on("h200").argv("serve", "--listen", "127.0.0.1:0", "--record", disk))
        url = next(line for line in server.stderr if "Serving" in line).split()[-1]
        unwritten = url.removesuffix("/metrics"), "gpuyard_history_unwritten_seconds"
        until(lambda: scrape(*unwritten)[0].value > 0)
        server.terminate()
        assert (server.wait(20), "The history lacks" in server.stderr.read()) == (1, True)


def test_no_time_is_counted_before_the_recorder_began_or_after_a_job_ended(on, tmp_path):
    yard, began = on("h200"), time.time()
    with serving(yard, "--record", tmp_path / "slow", "--interval", "5m"):
        pass
    assert on(None).json("report", tmp_path / "slow")["hours"] * 3600 <= time.time() - began + 1
    with serving(yard, "--record", tmp_path / "history"):
        time.sleep(4)  # by now, lines are seconds apart
        yard.spawn("run", "sleep", "1")
        ended = time.time()
        time.sleep(2)
    assert on(None).json("report", tmp_path / "history")["jobs"][0]["ended"] <= ended + 0.5


def test_a_second_recorder_of_one_node_is_refused_and_another_node_s_is_not(on, tmp_path):
    with serving(on("h200"), "--record", tmp_path), serving(on("a30"), "--record", tmp_path):
        second = on("h200").spawn("serve", "--listen", "127.0.0.1:0", "--record", tmp_path)
    assert (second.returncode, "records h200" in second.stderr) == (2, True)


def test_time_that_two_recorders_or_a_copy_have_counts_once(on, tmp_path):
    folder = tmp_path / "history"
    for start in (MARCH, MARCH + 1830):
        write_history(folder, [device_info("0")], start, 3)
    report = on(None).json("report", folder)
    assert report["total"]["capacity_gpu_hours"] == pytest.approx(3 + 1830 / 3600, abs=0.002)
    assert "counts once" in report["notes"][0]
    shutil.copytree(folder, tmp_path / "backup").rename(folder / "backup")
    assert on(None).json("report", folder)["total"] == pytest.approx(report["total"], abs=1e-4)


def test_a_history_keeps_only_what_names_a_job_and_is_private(on, start, tmp_path):
    yard, folder = on("a30"), tmp_path / "history"
    yard("sim", "load", "3", "narrow", "--name", SERVER)
    start(yard.argv("run", "sh", "-c", "cat; true", "--token=sesame"))
    until(lambda: any(one.command.startswith("sh") for one in holders(yard) if one.command))
    assert not any("sesame" in yard(command, "--json").stdout for command in ("queue", "status"))
    with serving(yard, "--record", folder):
        time.sleep(1)
    (file,) = folder.glob("gpuyard-*")
    assert ("sesame" in file.read_text(), file.stat().st_mode & 0o007) == (False, 0)
    jobs = on(None).json("report", folder)["jobs"]
    assert {job["command"] for job in jobs} == {"python serve.py", "sh"}


def test_an_old_history_stays_whole_and_shows_no_arguments(on, tmp_path):
    run = JobRun(id="a", kind="lease", user="u", command=SERVER)
    line = Minute(device="0", time=MARCH, seconds=60, sm_active=0, parts=(Part("a"),), runs=(run,))
    file = write_file(tmp_path / "history", MARCH, [line])
    page, table, before = tmp_path / "usage.html", tmp_path / "usage.csv", file.read_bytes()
    report = ("report", file.parent, "--by", "job", "--job", "serve.py")
    shown = [on(None)(*report, "--html", page, "--csv", table).stdout]
    shown += [on(None)(*report, "--json").stdout, page.read_text(), table.read_text()]
    assert [("sesame" in text, "python serve.py" in text) for text in shown] == [(False, True)] * 4
    assert file.read_bytes() == before


def test_a_file_that_may_not_be_read_gives_no_bill_of_the_rest(on, tmp_path):
    write_history(tmp_path / "history", [device_info("0")], MARCH, 2)
    next((tmp_path / "history").iterdir()).chmod(0)
    bound = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] * (os.geteuid() == 0)
    argv = [*bound, *on(None).argv("report", tmp_path / "history")]
    done = subprocess.run(argv, capture_output=True, text=True)
    assert (done.returncode, "Use sudo" in done.stderr) == (2, True)
