"""Is `batch` as quick as the best setting by hand? Needs a GPU, MPS, PyTorch, OpenMM and JAX.

    python benchmarks/sweeps.py [openmm] [training] [matmul] [memory]

The best of 1, 2, 4 and 8 runs at once, with and without MPS at 200/N percent, is found from short
steady turns. A whole sweep is then timed with that setting under `xargs -P`, and with `batch`.
It runs CUDA work and a private MPS daemon: no GPU setting is changed.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path

from jobs import JOBS
from mps_workers import mps_daemon

RUN = [sys.executable, str(JOBS / "sweep_run.py")]
COUNTS = (1, 2, 4, 8)
TURN_S = 2.0
WORK_S = 8.0  # of a run that is alone
os.environ["GPUYARD_READ_ONLY"] = "1"


def share(env, count):
    return env | {"CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": str(min(100, 200 // count))}


def turn(workers, seconds):
    for worker in workers:
        print(seconds, file=worker.stdin, flush=True)
    return sum(float(worker.stdout.readline()) for worker in workers)


def turns(kind, counts):
    """Steps a second in all, by the number at once and whether under MPS."""

    def started(count, env):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        return [subprocess.Popen([*RUN, kind], env=env, **pipes) for _ in range(count)]

    with mps_daemon() as env:
        plain = started(max(counts), os.environ)
        settings = {(count, False): plain[:count] for count in counts}
        settings |= {(count, True): started(count, share(env, count)) for count in counts}
        every = {worker for workers in settings.values() for worker in workers}
        turn(every, 0.2)
        rates = {setting: turn(workers, TURN_S) for setting, workers in settings.items()}
        for worker in every:
            worker.stdin.close()
        for worker in every:
            worker.wait()
    return rates


def by_hand(lines, count, with_mps):
    with mps_daemon() if with_mps else nullcontext(os.environ) as env:
        argv = ["xargs", "-d", "\n", "-n", "1", "-P", str(count), "sh", "-c"]
        began = time.monotonic()
        env = share(env, count) if with_mps else env
        subprocess.run(argv, input="\n".join(lines), text=True, env=env, check=True)
        return time.monotonic() - began


def by_batch(lines):
    """The seconds, with gpuyard's own start and end, and its JSON."""
    with tempfile.TemporaryDirectory() as folder:
        argv = [sys.executable, "-m", "gpuyard", "batch", "-", "--json", "-o", folder]
        began = time.monotonic()
        done = subprocess.run(argv, input="\n".join(lines), text=True, stdout=subprocess.PIPE)
        seconds, result = time.monotonic() - began, json.loads(done.stdout)
        for run in result["runs"]:
            run["output"] = Path(run["log"]).read_text()
    return seconds, result


def sweep(kind, runs, target):
    counts = (1, 2) if kind == "matmul" else COUNTS
    rates = turns(kind, counts)
    alone = rates[1, False]
    for with_mps in (False, True):
        figures = "  ".join(f"{n}: {rates[n, with_mps] / alone:.2f}" for n in counts)
        print(f"turns {'with MPS' if with_mps else 'by xargs -P'}, over one at a time: {figures}")
    count, with_mps = (1, False) if kind == "matmul" else max(rates, key=rates.get)
    lines = [shlex.join([*RUN, kind, str(round(WORK_S * alone))])] * runs
    hand_s = by_hand(lines, count, with_mps)
    batch_s, result = by_batch(lines)
    assert all((run["exit_code"], run["starts"]) == (0, 1) for run in result["runs"]), result
    print("its runs took", *(f"{run['seconds']:.0f}" for run in result["runs"]), "s")
    print(f"{runs} runs, {count} at once {'with' if with_mps else 'without'} MPS: {hand_s:.1f} s")
    print(f"batch: {batch_s:.1f} s, or {batch_s / hand_s:.3f} times that (target {target})")
    print("it chose", *(f"{one['jobs']}, since {one['why']}" for one in result["devices"]))


JAX_RUN = """
import time, jax, jax.numpy as jnp
step, x, end = jax.jit(lambda x: jnp.tanh(x @ x)), jnp.ones((256, 256)), time.time() + 6
while time.time() < end: x = step(x).block_until_ready()
print(x.device.memory_stats()["bytes_limit"] >> 20, "MiB in its pool")
"""
GROWING_RUN = """
import sys, time, torch
x = torch.ones(256, 256, device="cuda")
for gib in (0, int(sys.argv[1])):
    held, end = torch.empty(gib << 30, dtype=torch.uint8, device="cuda"), time.time() + 4
    while time.time() < end: (x @ x).sum().item()
"""


def memory():
    """Pools, and runs that grow late: the first one too, whose cap only the library has lowered."""

    def python(*words):
        return shlex.join([sys.executable, "-c", f"exec({words[0]!r})", *words[1:]])

    growing = [python(GROWING_RUN, gib) for gib in ("30", "1", "1", "30", "1", "1", "1", "1")]
    for name, lines in (("JAX", [python(JAX_RUN)] * 6), ("growing", growing)):
        seconds, result = by_batch(lines)
        print(f"{name}: {seconds:.0f} s")
        for run in result["runs"]:
            print(
                f"  exit {run['exit_code']}, {run['starts']} starts", run["output"][-200:].strip()
            )


if __name__ == "__main__":
    parts = {
        "openmm": lambda: sweep("openmm", 24, 1.10),
        "training": lambda: sweep("training", 24, 1.10),
        "matmul": lambda: sweep("matmul", 5, 1.05),
        "memory": memory,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    for part in parser.parse_args().parts:
        print(f"\n== {part}", flush=True)
        parts[part]()
