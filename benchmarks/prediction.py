"""Does `profile` predict a job's slowdown? Needs an H100 or H200, PyTorch, transformers and JAX.

    python benchmarks/prediction.py [--keep DIR] [--rounds N] [held_out] [tuning] [summary]

`held_out` and `tuning` record each job of that set, and time it under MPS's own caps at five
sizes. `summary` needs no GPU. Its peer is the proportional estimate: SM activity over the
slice's share of the SMs.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from mps_workers import (
    ALL_SMS,
    SIZES,
    at_once,
    close,
    job_names,
    mps_daemon,
    rate_alone,
    workers_at,
)

from gpuyard.profile.load import load_run
from gpuyard.profile.phases import steady_part
from gpuyard.profile.slowdown import predict_slowdown

LIMIT, TURNS, TURN_S = 1.2, 4, 0.15
os.environ["GPUYARD_READ_ONLY"] = "1"


def record(worker, job, file):
    worker.send(job, 1.8)
    profile = ["profile", "--pid", str(worker.process.pid), "--duration", "1", "-o", file]
    subprocess.run(
        [sys.executable, "-m", "gpuyard", *profile], stdout=subprocess.DEVNULL, check=True
    )
    worker.answer()


def slowdown_of(turns, sms):
    """A turn has a rate for each size, all taken within about a second."""
    return statistics.median(turn[str(ALL_SMS)] / turn[str(sms)] for turn in turns)


def measure(jobs, file, rounds):
    """A launch-bound job's rate drifts with the host, and differs from one process to the next.

    So the sizes take short turns, and each round has new processes.
    """
    turns = {}
    for number in range(rounds):
        with mps_daemon() as env:
            workers = workers_at(env, SIZES)
            for job in jobs:
                at_once(workers.values(), job, 0)
                if number == 0:
                    record(workers[ALL_SMS], job, file.with_name(f"{job}.jsonl"))
                turns.setdefault(job, []).extend(
                    {str(sms): rate_alone(worker, job, TURN_S) for sms, worker in workers.items()}
                    for _ in range(TURNS)
                )
                file.write_text(json.dumps(turns))
                figures = (f"{slowdown_of(turns[job], sms):.2f}" for sms in SIZES)
                print(f"{job:25}", *figures, flush=True)
            close(workers.values())


def held_out(folder, rounds):
    measure(job_names("held_out"), folder / "held_out.json", rounds)


def tuning(folder, rounds):
    measure(job_names("tuning"), folder / "tuning.json", rounds)


def predicted(series, share):
    """The expected and the cautious slowdown. A soft slice keeps all the memory bandwidth."""
    return predict_slowdown(series, share, 1)[:2]


def proportional(series, share):
    """It has one figure for both."""
    slowdown = max(1, series.mean("sm_active") / share)
    return slowdown, slowdown


def judge(label, real, said):
    cases = [(slowdown, *figures) for slowdown, figures in zip(real, said, strict=True)]
    errors = [abs(expected / slowdown - 1) for slowdown, expected, _ in cases]
    missed = sum(slowdown <= LIMIT < cautious for slowdown, _, cautious in cases)
    false = sum(cautious <= LIMIT < slowdown for slowdown, _, cautious in cases)
    print(
        f"  {label}: median error {statistics.median(errors):.1%}, worst {max(errors):.0%};",
        f"{missed} missed fits, {false} false ones",
    )


def summary(folder, _):
    for file in (folder / "held_out.json", folder / "tuning.json"):
        if file.exists():
            jobs = json.loads(file.read_text())
            recorded = [steady_part(load_run(folder / f"{job}.jsonl").series[0]) for job in jobs]
            cases = [(series, sms / ALL_SMS) for series in recorded for sms in SIZES]
            real = [slowdown_of(jobs[job], sms) for job in jobs for sms in SIZES]
            fits = sum(slowdown <= LIMIT for slowdown in real)
            print(f"{file.stem}: {len(jobs)} jobs, {len(real)} cases, {fits} within {LIMIT}")
            judge("gpuyard", real, [predicted(*case) for case in cases])
            judge("proportional", real, [proportional(*case) for case in cases])


if __name__ == "__main__":
    parts = {part.__name__: part for part in (held_out, tuning, summary)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--keep", type=Path, help="a folder for the recordings and rates")
    parser.add_argument("--rounds", type=int, default=3, help="sets of processes for each job")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for part in args.parts:
            print(f"\n== {part}", flush=True)
            parts[part]((args.keep or Path(scratch)).absolute(), args.rounds)
