"""Is `try` right? Needs an H100 or H200, PyTorch and JAX.

    python benchmarks/trials.py [--keep DIR] [--small-jax] [rate] [counters] [reference] [summary]

`rate` and `counters` run `gpuyard try` on ten jobs, with and without --rate. `reference` measures
them without gpuyard, for four times as long. `summary` compares those, and needs no GPU.
With --small-jax, the one job is a loop whose GPU counters mislead, on 16 and 32 SMs.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from jobs import JOBS
from jobs.ordinary_jobs import MISLEADING, ORDINARY
from mps_workers import ALL_SMS, SIZES, at_once, close, mps_daemon, rate_alone, workers_at

GPUYARD = [sys.executable, "-m", "gpuyard"]
LIMIT, ROUNDS, ROUND_S = 1.2, 2, 3
os.environ["GPUYARD_READ_ONLY"] = "1"


def try_all(folder, jobs, way, flags):
    for name in jobs:
        if (folder / f"{name}.{way}.json").exists():  # kept from before
            continue
        began = time.monotonic()
        options = [
            "--json",
            "-o",
            folder / f"{name}.{way}.jsonl",
            "--duration",
            "1.5",
            *flags(name),
            *(["--sms", "16,32"] if name in MISLEADING else []),
        ]
        job = [sys.executable, JOBS / "ordinary_jobs.py", name]
        done = subprocess.run(
            ["timeout", "120", *GPUYARD, "try", *options, "--", *job],
            capture_output=True,
            text=True,
        )
        if done.returncode:
            print(name, "failed:", done.stderr[-1200:])
            continue
        report = json.loads(done.stdout) | {"runs": done.stderr.count("\nRun ")}
        (folder / f"{name}.{way}.json").write_text(json.dumps(report))
        points = ", ".join(f"{trial['sms']}: {trial['slowdown']:.2f}" for trial in report["trials"])
        need = report["devices"][0]["memory_need_bytes"] >> 20
        took = time.monotonic() - began
        print(f"{name:23} {report['runs']} runs, {took:.0f} s, {need} MiB, {points}")


def rate(folder, jobs):
    """One JAX job shows the search for a memory need. The other starts too slowly for that."""
    memory = dict.fromkeys(("jax_training", *MISLEADING), ("--mem", "4G"))
    try_all(
        folder, jobs, "rate", lambda name: ["--rate", r"([\d.]+) steps/s", *memory.get(name, [])]
    )


def counters(folder, jobs):
    try_all(
        folder, jobs, "counters", lambda name: ["--mem", "4G"] if name.startswith("jax") else []
    )


def tried(folder, name):
    files = {way: folder / f"{name}.{way}.json" for way in ("rate", "counters")}
    return {way: json.loads(file.read_text()) for way, file in files.items() if file.exists()}


def reference(folder, jobs):
    """Briefly at every size, and for long where `try` ran or the answer is close."""
    rates = {name: {sms: [] for sms in (ALL_SMS, *SIZES)} for name in jobs}
    with mps_daemon() as env:
        workers = workers_at(env, SIZES)
        for name, found in rates.items():
            at_once(workers.values(), name, 0)
            brief = {sms: rate_alone(worker, name, 0.25) for sms, worker in workers.items()}
            close_calls = {s for s in SIZES if abs(brief[ALL_SMS] / brief[s] / LIMIT - 1) < 0.05}
            ran = {t["sms"] for report in tried(folder, name).values() for t in report["trials"]}
            for _ in range(ROUNDS):
                for sms in {ALL_SMS, *ran, *close_calls}:
                    found[sms].append(rate_alone(workers[sms], name, ROUND_S))
            for sms, rate in brief.items():
                found[sms] = found[sms] or [rate]
            (folder / "reference.json").write_text(json.dumps(rates))
        close(workers.values())


def summary(folder, jobs):
    real = {
        name: {
            sms: statistics.mean(rates[str(ALL_SMS)]) / statistics.mean(rates[str(sms)])
            for sms in SIZES
        }
        for name, rates in json.loads((folder / "reference.json").read_text()).items()
        if name in jobs
    }
    for way in ("rate", "counters"):
        errors, by_counters, same, runs = [], [], 0, []
        for name, slowdowns in real.items():
            if report := tried(folder, name).get(way):
                found = {trial["sms"]: trial["slowdown"] for trial in report["trials"]}
                errors += [abs(slowdown / slowdowns[sms] - 1) for sms, slowdown in found.items()]
                by_counters += [
                    abs(trial["by_counters"] / slowdowns[trial["sms"]] - 1)
                    for trial in report["trials"]
                    if trial["by_counters"]
                ]
                same += smallest(found) == smallest(slowdowns)
                runs.append(report["runs"])
                pairs = ", ".join(f"{sms}: {found[sms]:.2f}/{slowdowns[sms]:.2f}" for sms in found)
                print(f"  {name:23} {smallest(found)}/{smallest(slowdowns)} SMs; {pairs}")
        if not runs:
            print(f"try by {way}: not run")
            continue
        print(
            f"try by {way}: median error {statistics.median(errors):.1%}, worst {max(errors):.0%}"
        )
        print(f"  the same size for {same} of {len(real)}; runs: {sorted(runs)}")
        print(
            f"  the GPU's counters alone, in the same runs: median error "
            f"{statistics.median(by_counters):.1%}, worst {max(by_counters):.0%}"
        )


def smallest(slowdowns):
    return min((sms for sms, slowdown in slowdowns.items() if slowdown <= LIMIT), default=ALL_SMS)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (rate, counters, reference, summary)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--keep", type=Path, help="a folder for the recordings and rates")
    parser.add_argument("--small-jax", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for part in args.parts:
            print(f"\n== {part}", flush=True)
            parts[part](args.keep or Path(scratch), MISLEADING if args.small_jax else ORDINARY)
