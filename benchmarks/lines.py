"""Is `profile --lines` right, cheap and harmless? Needs a GPU, nvcc, PyTorch, transformers, JAX
and CuPy.

    python benchmarks/lines.py [stalls] [overhead] [launches] [neighbours] [crashes] [guide]

It only runs CUDA work and reads counters: no GPU setting is changed.
"""

import argparse
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from jobs import JOBS

from gpuyard.profile.lines import injection
from gpuyard.profile.lines.tracee import Tracee

GPUYARD = [sys.executable, "-m", "gpuyard"]
STALLED = ("with_jax", "with_cupy", "four_stalls", "workers", "trainer")
STALLED += ("no_workers", "copies", "slow_producer")
PAIRS = 10
os.environ["GPUYARD_READ_ONLY"] = "1"


def started(*argv, options=()):
    command = [*GPUYARD, *options, "profile", "--lines", "--json", "--", *argv]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen(command, text=True, **pipes)


def result(job):
    """The report, and the lines that the job printed."""
    report, said = job.communicate("\n", timeout=120)
    assert job.returncode == 0, (job.returncode, said[-2000:], report[:500])
    return json.loads(report), said.strip().splitlines()


def stalls():
    print("program: each planted line's share by its timer, and as it was reported")
    _stalls_of(["bound_by_the_gpu"])  # alone, with no other profiler at work
    _stalls_of(STALLED)


def _stalls_of(names):
    jobs = {name: started(sys.executable, JOBS / "stalled_jobs.py", name) for name in names}
    for job in jobs.values():  # or the first would share its CPUs with the others' imports
        next(line for line in job.stderr if line == "ready\n")
    for name, job in jobs.items():
        report, said = result(job)
        timers = {int(line): share for line, share in json.loads(said[-1]).items()}
        (device,) = report["devices"]
        found = {stall["line"]: stall for stall in device["stalls"]}
        figures = [
            f"{share:.3f} {found[line]['idle_share']:.3f} {found[line]['cause']}"
            if line in found
            else f"{share:.3f} missed"
            for line, share in sorted(timers.items(), key=lambda item: -item[1])
        ]
        other = max((one["idle_share"] for n, one in found.items() if n not in timers), default=0)
        errors = [abs(s - found.get(n, {}).get("idle_share", 0)) for n, s in timers.items()]
        is_first = not timers or next(iter(found), None) == max(timers, key=timers.get)
        print(f"{name}: {'; '.join(figures) or 'none'}")
        print(
            f"  the first is {'right' if is_first else 'WRONG'}; worst error "
            f"{max(errors, default=0):.3f}; largest other line {other:.3f}; {device['verdict']} "
            f"over {device['seconds']} s; idle by the counters {1 - device['gr_active']:.3f}",
            *report["notes"],
        )


def hours_bytes(file):
    """Four samples a second. Traces are as many for two minutes, and then one for each 5 s."""
    sizes = {"sample": [], "trace": []}
    for line in file.read_text().splitlines(keepends=True):
        sizes.get(json.loads(line)["type"], []).append(len(line))
    sample, trace = (max(sizes[kind]) for kind in ("sample", "trace"))
    return 4 * 3600 * sample + (4 * 120 + 3480 / 5) * trace + file.stat().st_size


def waiting(name, *prefix):
    argv = [*prefix, sys.executable, JOBS / "traced_jobs.py", name]
    return subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def overhead():
    """Each job has imported PyTorch beforehand, and they take their turns one after another."""

    def rate(job):
        return float(job.communicate("\n")[0].splitlines()[0])

    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, f"{pair}.jsonl") for pair in range(PAIRS)]
        lines = [[*GPUYARD, "profile", "--lines", "-o", file, "--"] for file in files]
        pairs = [[waiting("launch_bound"), waiting("launch_bound", *one)] for one in lines]
        peer = waiting("profiled")
        for job in [peer, *(job for pair in pairs for job in pair)]:
            job.stdout.readline()
        plain, ratios = [], []
        for number, jobs in enumerate(pairs):
            rates = {job: rate(job) for job in jobs[:: 1 if number % 2 else -1]}
            plain.append(rates[jobs[0]])
            ratios.append(rates[jobs[0]] / rates[jobs[1]] - 1)
        print(f"an hour's recording of it would have {hours_bytes(files[0]) / 1e6:.1f} MB")
    error = statistics.stdev(ratios) / PAIRS**0.5
    print(f"ResNet-50 at batch 1: {statistics.mean(plain):.0f} steps a second")
    print(f"--lines slows it by {statistics.mean(ratios):+.1%} (standard error {error:.1%})")
    print("  in each pair:", *(f"{ratio:+.1%}" for ratio in ratios))
    slower = statistics.mean(plain) / rate(peer) - 1
    print(f"torch.profiler with stacks slows it by {slower:+.0%}")


def launches():
    """For tuning. All jobs share one CPU at once, so a change in its speed meets them alike."""
    prefixes = {"plain": (), "--lines": (*GPUYARD, "profile", "--lines", "--")}
    jobs = [(name, waiting("tiny_launches", *one)) for name, one in [*prefixes.items()] * 2]
    for _, job in jobs:
        job.stdout.readline()
    for _, job in jobs:
        print(file=job.stdin, flush=True)
    costs = [(name, float(job.communicate()[0].splitlines()[0])) for name, job in jobs]
    plain = statistics.mean(cost for name, cost in costs if name == "plain")
    for name, cost in costs:
        print(f"{name}: {cost:.2f} µs of CPU for a launch, {cost / plain - 1:+.1%}")


def neighbours():
    job = [sys.executable, JOBS / "traced_jobs.py"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["nvcc", JOBS / "narrow_job.cu", "-o", f"{folder}/narrow"], check=True)
        cases = {
            name: ([*job, name], ()) for name in ("torch_profiler", "jax_profiler", "captures")
        }
        cases["torchrun"] = [*torchrun, job[1], "ranks"], ()
        cases["plain CUDA, with no counters"] = [f"{folder}/narrow"], ("--source", "dcgm")
        for name, (argv, options) in cases.items():
            report, said = result(started(*argv, options=options))
            (device,) = report["devices"]
            print(f"{name}: it printed {said[-1:]}; {device['verdict']}.", *report["notes"])
            print("  stalls", [(one["line"], one["idle_share"]) for one in device["stalls"][:3]])
            print(
                "  kernels",
                [(k["name"][:30], *list(k.values())[1:]) for k in device["kernels"]][:2],
            )
    print("gpuyard.record:", flush=True)
    subprocess.run([*job, "notebook"], check=True)


def hammered(argv):
    """A job's exit code and its windows, which last a millisecond and follow each other at once."""
    address, has_news, windows = f"gpuyard-trace/{os.urandom(8).hex()}", threading.Event(), 0
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(f"\0{address}")
        listener.listen()
        listener.settimeout(60)
        job = subprocess.Popen(argv, env=injection.tracing_env(os.environ, address))
        connection, _ = listener.accept()
    connection.send(os.fsencode(injection.cupti_for(job.pid, None)[0]))
    tracee = Tracee(connection, job.pid, None, has_news)
    threading.Thread(target=tracee.listen).start()
    (hung := threading.Timer(20, job.kill)).start()
    while tracee.is_traced:
        has_news.clear()
        tracee.trace(0.001)
        while tracee.is_traced and tracee.is_in_window:
            has_news.wait(0.1)
            has_news.clear()
        windows += bool(tracee.window and tracee.window.operations)
    job.wait()
    hung.cancel()
    assert not tracee.why, tracee.why
    return job.returncode, windows


def crashes():
    """Windows that begin and end while other threads copy. GPUYARD_CUPTI picks the libcupti."""
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(3) as pool:
        subprocess.run(["nvcc", JOBS / "copying_job.cu", "-o", f"{folder}/job"], check=True)
        runs = list(pool.map(hammered, [[f"{folder}/job", threads] for threads in "124" * 4]))
    print("runs by their exit code, -9 if hung:", dict(Counter(code for code, _ in runs)))
    print(sum(windows for _, windows in runs), "windows with work in them")


def guide():
    """The example of docs/guide-slow-job.md, before and after its mend."""
    with tempfile.TemporaryDirectory() as folder:
        script = (JOBS / "guide_training.py").read_text()
        for name, text in (("before", script), ("after", script.replace("workers=0", "workers=8"))):
            Path(folder, "train.py").write_text(text)
            profile = [*GPUYARD, "profile", "--lines", "-o", f"{name}.jsonl", "--"]
            subprocess.run([*profile, sys.executable, "train.py"], cwd=folder, check=True)
        subprocess.run([*GPUYARD, "report", "before.jsonl", "after.jsonl"], cwd=folder, check=True)


if __name__ == "__main__":
    every = stalls, overhead, launches, neighbours, crashes, guide
    parts = {part.__name__: part for part in every}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    for part in parser.parse_args().parts:
        print(f"\n== {part}", flush=True)
        parts[part]()
