"""Do soft slices hold, and pay? Needs a Hopper or later GPU, nvcc, PyTorch, JAX and CuPy.

    python benchmarks/soft_slices.py [throughput] [latency] [neighbours] [caps] [start] [idle]

It runs CUDA jobs under a private MPS daemon: no GPU setting is changed.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time

from jobs import JOBS
from mps_workers import Worker, at_once, close

import gpuyard

RUN = [sys.executable, "-m", "gpuyard", "run"]
SMALL, HEAVY = "resnet_served", "prefill_1b"
MIB = 1 << 20
os.environ["GPUYARD_READ_ONLY"] = "1"


def soft(sms, memory="4G"):
    return [*RUN, "--soft", "--mem", memory, "--sms", str(sms), "--"]


def shared(memory="4G"):
    return [*RUN, "--share", "--mem", memory, "--"]


def throughput():
    for job in (SMALL, "prefill_small_graph"):
        sliced, capped = ([Worker(prefix) for _ in range(7)] for prefix in (shared(), soft("14%")))
        at_once(sliced + capped, job, 0)
        before, after = (
            sum(rate for rate, _ in at_once(some, job, 2)) for some in (sliced, capped)
        )
        print(f"7 × {job}: {before:.0f}/s time-sliced, {after:.0f}/s soft: {after / before:.2f}×")
        close(sliced + capped)


def latency():
    pairs = {
        "time-sliced": (Worker(shared()), Worker(shared("8G"))),
        "soft": (Worker(soft("13%")), Worker(soft("49%", "8G"))),
    }
    for small, heavy in pairs.values():
        small.send(SMALL, 0), heavy.send(HEAVY, 0)
    everyone = [worker for pair in pairs.values() for worker in pair]
    for worker in everyone:
        worker.answer()
    for name, (small, heavy) in pairs.items():
        ((_, alone),) = at_once([small], SMALL, 1.5)
        heavy.send(HEAVY, 2)
        time.sleep(0.3)
        ((_, beside),) = at_once([small], SMALL, 1.5)
        heavy.answer()
        print(f"{name}: p99 {alone:.2f} ms alone, {beside:.2f} ms beside prefill")
        print(f"  {beside / alone:.2f} times")
    close(everyone)


def neighbours():
    """Each of eight workers has 16 SMs. One is timed while some of the others work."""
    first, *others = workers = [Worker(soft(16)) for _ in range(8)]
    for job, beside in (
        (SMALL, SMALL),
        (SMALL, "one_block"),
        (SMALL, "long_matmul"),
        ("one_block", SMALL),
        ("long_matmul", SMALL),
    ):
        first.send(job, 0)
        at_once(others, beside, 0)
        first.answer()
        ((alone, _),) = at_once([first], job, 0.4)
        costs = []
        for count in (1, 3, 7):
            for other in others[:count]:
                other.send(beside, 0.5)
            time.sleep(0.05)
            costs.append(f"{alone / at_once([first], job, 0.4)[0][0]:.2f}")
            for other in others[:count]:
                other.answer()
        print(f"{job} beside 1, 3 and 7 × {beside}: {', '.join(costs)} times slower")
    close(workers)


def caps():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with tempfile.TemporaryDirectory() as folder, gpuyard.open_node() as node:
        python = [sys.executable, JOBS / "greedy_job.py"]
        commands = {name: [*python, name] for name in ("torch", "graph", "cupy", "jax")}
        jobs = {
            name: subprocess.Popen([*soft(24), *argv], **pipes) for name, argv in commands.items()
        }
        neighbour = Worker(soft(12))
        neighbour.send(SMALL, 0)
        program = f"{folder}/greedy"
        subprocess.run(["nvcc", "-arch=native", JOBS / "greedy_job.cu", "-o", program], check=True)
        jobs["cuda"] = subprocess.Popen([*soft(24), program], **pipes)
        totals = {name: int(job.stdout.readline()) for name, job in jobs.items()}
        neighbour.answer()
        print("Each is capped at 24 SMs and 4096 MiB.")
        for name, job in jobs.items():
            print(file=job.stdin, flush=True)
            time.sleep(0.2)
            seen = gpuyard.sample(node, 0.5).observations[0]
            job.stdout.readline()
            sms = seen.reading.sm_active * seen.device.sm_count
            print(f"{name:6} sees {totals[name] // MIB} MiB, and kept {sms:.1f} SMs active")
        for name, job in jobs.items():
            print(f"{name:6} allocated until {job.stdout.readline().strip()}")
        for process in node.gpus()[0].processes:
            print(f"{process.memory_bytes // MIB:6} MiB held by {process.command[-25:]}")
        print(f"the neighbour still works: {at_once([neighbour], SMALL, 0.2)[0][0]:.0f} steps/s")
        for job in jobs.values():
            job.stdin.close()
        close([neighbour])
        print("exit codes:", *(job.wait() for job in jobs.values()))
        print("processes left on the GPU:", len(node.gpus()[0].processes))


def start():
    def seconds(prefix):
        began = time.time()
        return (
            float(subprocess.check_output([*prefix, "date", "+%s.%N"], stderr=subprocess.DEVNULL))
            - began
        )

    def median_s(prefix):
        return statistics.median(seconds(prefix) for _ in range(5))

    prefixes = {"bare": [], "run": [*RUN, "--"], "run --soft, first on its GPU": soft(16)}
    for name, prefix in prefixes.items():
        print(f"{name}: {median_s(prefix):.3f} s to the job's start")
    with subprocess.Popen(
        [*soft(16), "cat"], stdin=subprocess.PIPE, stderr=subprocess.PIPE
    ) as first:
        first.stderr.readline()
        print(f"run --soft, beside another: {median_s(soft(16)):.3f} s")


def idle():
    with tempfile.NamedTemporaryFile("w") as policy:
        print("{version: v1, limits: {idle: 10s}, on-idle: end}", file=policy, flush=True)
        env = os.environ | {"GPUYARD_POLICY": policy.name}
        busy, resting = Worker(soft(32), env), Worker(soft(32), env)
        at_once([busy, resting], SMALL, 1)
        rested = time.monotonic()
        busy.send(SMALL, 14)
        code = resting.process.wait(30)
        print(f"the idle job: exit {code}, {time.monotonic() - rested:.1f} s after its last work")
        rate, _ = busy.answer()
        close([busy])
        print(f"the busy job beside it: {rate:.0f} steps/s, exit {busy.process.returncode}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (throughput, latency, neighbours, caps, start, idle)}
    for name in sys.argv[1:] or parts:
        print(f"\n== {name}", flush=True)
        parts[name]()
