"""`profile -o FILE` under a launcher, and the report on its ranks."""

import shlex
import subprocess
from pathlib import Path

import pytest

from gpuyard.profile.recording.rank_files import rank_path
from tests.nodes import recording
from tests.sandbox import sandbox
from tests.servers import until

SRUN = {"SLURM_PROCID": "2", "SLURM_STEP_NUM_TASKS": "4"}


@pytest.mark.parametrize(
    ("name", "environ", "own"),
    [
        ("gpt2.jsonl", SRUN, "gpt2.rank2of4.jsonl"),
        ("run", SRUN | {"PMI_RANK": "5", "PMI_SIZE": "8"}, "run.rank5of8"),
        ("run-2.jsonl", SRUN, "run-2.jsonl"),
        ("run.jsonl", {"SLURM_PROCID": "0", "SLURM_NTASKS": "4"}, "run.jsonl"),  # a batch script
        ("/dev/null", SRUN, "/dev/null"),
    ],
)
def test_only_ranks_that_would_share_a_file_get_their_own(name, environ, own):
    assert rank_path(Path(name), environ) == Path(own)


def test_srun_s_ranks_are_merged_and_the_one_that_lags_is_named(on, need, tmp_path):
    need("slurmctld")
    yard = on("dgx-h100")
    kind = '$([ "$SLURM_PROCID" = 2 ] && echo compute-bound || echo narrow)'
    job = f"CUDA_VISIBLE_DEVICES=$SLURM_PROCID exec {shlex.join(yard.argv('sim', 'job'))} {kind}"
    with sandbox(tmp_path) as box:
        box.start_slurm()
        box.run("srun", "-N2", "-n4", *yard.argv("profile", "-o", "run.jsonl", "sh", "-c", job))
    files = sorted(tmp_path.glob("run.*"))
    assert [file.name for file in files] == [f"run.rank{rank}of4.jsonl" for rank in range(4)]
    report = on(None).json("report", tmp_path / "run.jsonl")
    assert report == on(None).json("report", *files)
    assert [device["device"] for device in report["devices"]] == [
        f"{rank} of rank {rank} on dgx-h100" for rank in range(4)
    ]
    assert "of rank 2 on dgx-h100 lags" in " ".join(report["notes"])


def test_a_missing_rank_is_named_and_an_earlier_job_s_files_are_left_out(on, tmp_path):
    recording(tmp_path / "run.rank5of8.jsonl", ["narrow"] * 4)
    for rank in (0, 2):
        recording(tmp_path / f"run.rank{rank}of3.jsonl", ["narrow"] * 4)
    report = on(None).json("report", tmp_path / "run.jsonl")
    assert len(report["devices"]) == 2
    assert "Ranks with no recording of this job: 1." in report["notes"]


def test_a_second_writer_of_one_file_is_refused(on, tmp_path):
    yard, file = on("h200"), tmp_path / "run.jsonl"
    with subprocess.Popen(yard.argv("profile", "-o", file, "cat"), stdin=subprocess.PIPE):
        until(lambda: file.exists() and file.stat().st_size)
        second = yard.spawn("profile", "-o", file, "true")
    assert (second.returncode, "another run is writing" in second.stderr) == (2, True)
