import re

import pytest

from gpuyard.formats.topo_matrix import format_matrix
from tests.topologies import built_in

JOB = ("--runner-bin", "mpirun.openmpi", "--num-procs", 8, "--app-run-cmd", "./solver in")


@pytest.fixture
def ring(tmp_path):
    path = tmp_path / "ring.txt"
    path.write_text("src dst bytes\n" + "".join(f"{r} {(r + 1) % 8} 1e9\n" for r in range(8)))
    return path


def test_result_has_nvtags_form_then_the_busiest_links(on, ring):
    lines = on("dgx-1")("tune", "--traffic", ring).stdout.splitlines()
    assert lines[:2] == ["Better mapping found!", "Max Congestion_improvement: 80.00%"]
    assert re.fullmatch(r"Avg Congestion_improvement: \d+\.\d\d%", lines[2])
    assert sorted(lines[3].split(",")) == list("01234567")
    assert {"Busiest links before:", "Busiest links after:"} < set(lines)
    assert "simulated" in lines[-1]


@pytest.mark.parametrize(
    ("node", "flags", "outcome"),
    [("dgx-h100", (), "uniform"), ("dgx-1", ("--threshold", 90), "under-threshold")],
)
def test_default_is_kept_and_the_reason_given(on, ring, node, flags, outcome):
    result = on(node).json("tune", "--traffic", ring, *flags)
    assert (result["outcome"], result["mapping"]) == (outcome, list(range(8)))
    assert result["after"] == result["before"]
    assert "keeping the default" in on(node)("tune", "--traffic", ring, *flags).stdout


def test_pasted_topology_needs_no_gpu_and_scores_a_mapping_alike(on, ring, tmp_path):
    (tmp_path / "topo.txt").write_text(format_matrix(built_in("dgx-1")))
    tuned = on("dgx-1").json("tune", "--traffic", ring, "-o", tmp_path / "map.json")
    flags = ("--topology", tmp_path / "topo.txt", "--mapping", tmp_path / "map.json")
    scored = on(None).json("tune", "--traffic", ring, *flags)
    assert (scored["outcome"], scored["simulated"]) == ("scored", False)
    assert scored["after"] == tuned["after"]


@pytest.mark.parametrize(
    ("slots", "error"),
    [("0,1,2", "places 3 ranks"), ("0,1,2,3,4,5,6,8", "slot 8"), ("0,0,2,3,4,5,6,7", "2 ranks on")],
)
def test_mapping_that_does_not_fit_is_refused(on, ring, tmp_path, slots, error):
    (tmp_path / "map").write_text(slots)
    flags = ("--traffic", ring, "--mapping", tmp_path / "map")
    assert error in on("dgx-1")("tune", *flags, code=2).stderr


def test_cache_is_keyed_by_command_ranks_and_links(on, need, ring):
    need("mpirun.openmpi")

    def gpus(node, *job):
        return [rank["gpu"] for rank in on(node).json("run", *job, "--dry-run")["ranks"]]

    tuned = on("dgx-1").json("tune", "--traffic", ring, *JOB)["mapping"]
    assert gpus("dgx-1", *JOB) == tuned != list(range(8))
    assert gpus("pcie-8", *JOB) == gpus("dgx-1", *JOB[:-1], "./solver other") == list(range(8))
    assert gpus("dgx-1", *JOB[:3], 7, *JOB[4:]) == list(range(7))


def test_cache_that_cannot_be_made_names_its_option(on, need):
    need("mpirun.openmpi")
    assert "Give a --cache-dir" in on("dgx-1")("tune", *JOB, "--cache-dir=/proc/x", code=1).stderr


def test_a_finished_result_outlives_a_cache_or_a_file_that_cannot_be_written(on, need, ring):
    need("mpirun.openmpi")
    flags = ("tune", "--traffic", ring, *JOB, "--cache-dir=/proc/x")
    done = on("dgx-1")(*flags)
    assert ("Better mapping" in done.stdout, "is not cached" in done.stderr) == (True, True)
    assert "Better mapping" in on("dgx-1")(*flags, "-o", "/proc/map.json", code=1).stdout


def test_second_program_after_a_colon_is_refused(on, need):
    need("mpirun.openmpi")
    said = on("dgx-1")("run", *JOB[:-1], "./ocean : -n 2 ./air", "--dry-run", code=2).stderr
    assert "a second program" in said


def test_login_node_plans_by_the_mapping_s_own_topology(on, need, ring, tmp_path):
    need("mpirun.openmpi")
    tuned = on("dgx-1").json("tune", "--traffic", ring, "-o", tmp_path / "map.json")["mapping"]
    (tmp_path / "hosts").write_text("far-away slots=8\n")
    flags = ("--mapping", tmp_path / "map.json", "--hostfile", tmp_path / "hosts", "--dry-run")
    assert [rank["gpu"] for rank in on(None).json("run", *JOB, *flags)["ranks"]] == tuned


def test_page_draws_traffic_and_links_and_keeps_names_as_text(on, ring, tmp_path):
    (tmp_path / "topo.txt").write_text(format_matrix(built_in("dgx-1")).replace("mlx5", "<b>"))
    ring.write_text(ring.read_text() + "0 15 9e9\n")
    page = tmp_path / "page.html"
    on(None)("tune", "--traffic", ring, "--topology", tmp_path / "topo.txt", "--html", page)
    assert page.read_text().count("<rect") == 2 * 9
    assert page.read_text().count("<circle") == 2 * 8
    assert "&lt;b&gt;_0 out" in page.read_text()


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        ((), "needs --runner-bin"),
        ((*JOB, "--nodes", 2), "--nodes goes with --traffic"),
        ((*JOB[:-1], "./solver < in"), "needs `sh -c"),
        ((*JOB[:-1], "./solver 'in"), "Close the quote"),
        ((*JOB, "--verify", "--duration", "5s"), "does not go with --verify"),
        ((*JOB, "-o", "/no/such/map.json"), "no folder"),
        ((*JOB, "--hostfile", ""), "--hostfile is given an empty name"),
        ((*JOB, "--force"), "--force needs an image"),
        (("--traffic", "t.txt", "--runner-args=-x"), "--runner-args needs --runner-bin"),
        (("--runner-bin", "true", *JOB[2:]), "is not srun, or the mpirun"),
    ],
)
def test_bad_flags_are_refused_before_any_run(on, flags, error):
    assert error in on("dgx-1")("tune", *flags, code=2).stderr
