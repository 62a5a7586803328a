"""Is `profile` right, and cheap? Needs a Hopper or later GPU, PyTorch, torchvision and CuPy.

    python benchmarks/measuring.py [activity] [verdicts] [overhead]

It only runs CUDA work and reads counters: no GPU setting is changed.
"""

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time

import torch
from jobs import gpu_jobs

GPUYARD = [
    sys.executable,
    "-m",
    "gpuyard",
]
SMS = torch.cuda.get_device_properties(0).multi_processor_count
os.environ["GPUYARD_READ_ONLY"] = "1"


def beside(step, *args):
    """The output of a gpuyard command that runs while `step` repeats."""
    gpu_jobs.run_for(step, 0)  # compiles and tunes
    gpu_jobs.run_for(step, 0.4)
    with tempfile.TemporaryFile("w+") as out:
        command = subprocess.Popen([*GPUYARD, *args], stdout=out)
        gpu_jobs.run_until(step, lambda: command.poll() is not None)
        out.seek(0)
        return out.read()


def profiled(step, *args):
    options = ("--pid", str(os.getpid()), "--duration", "1.6", "--json", *args)
    return json.loads(beside(step, "profile", *options))["devices"][0]


def activity():
    print("blocks  GPU-Util  SM active  blocks/SMs x busy  within 0.02 and 20%")
    for blocks in (1, SMS // 5, SMS // 2, SMS):
        log = []
        step = gpu_jobs.spin(blocks, busy_log=log)
        device = profiled(step)
        log.clear()
        busy = gpu_jobs.run_for(step, 0.5) * statistics.mean(log)
        expected, measured = blocks / SMS * busy, device["sm_active"]
        close = abs(measured - expected) <= min(0.02, 0.2 * expected)
        print(f"{blocks:6}  {device['gpu_util']:8.2f}  {measured:9.4f}  {expected:17.4f}  {close}")
    glances = [json.loads(beside(step, "status", "--json"))["gpus"][0] for _ in range(8)]
    print("status under full load:", *(f"{gpu['sm_active']:.3f}" for gpu in glances))
    rows = beside(step, "dmon", "-e", "1002", "-d", "5", "-c", "200", "--json").splitlines()
    values = [json.loads(row)["sm_active"] for row in rows]
    known = [value for value in values if value is not None]
    print(f"5 ms windows under full load: {len(values) - len(known)} unknown, {len(known)} known,")
    print(f"  the lowest {min(known):.3f}")


def verdicts():
    for name, build, expected in gpu_jobs.VERDICTS:
        device = profiled(build())
        mark = "ok" if device["verdict"] == expected else f"WRONG, expected {expected}"
        figures = f"util {device['gpu_util']:.2f} SM {device['sm_active']:.3f}"
        print(f"{name:30} {figures} {device['verdict']:15} {mark}", *device["notes"])
        torch.cuda.empty_cache()


def overhead():
    """The profiler is paused and resumed, so that drift hits both sides alike."""
    for name in ("mlp_batch_4096", "resnet50_batch_1"):
        step = gpu_jobs.TUNING[name]()
        argv = [*GPUYARD, "profile", "--pid", str(os.getpid())]
        profiler = subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        gpu_jobs.run_for(step, 2)
        ratios = []
        for _ in range(80):
            profiler.send_signal(signal.SIGSTOP)
            alone = gpu_jobs.run_for(step, 0.25)
            profiler.send_signal(signal.SIGCONT)
            ratios.append(alone / gpu_jobs.run_for(step, 0.25) - 1)
        profiler.terminate()
        profiler.wait()
        error = statistics.stdev(ratios) / len(ratios) ** 0.5
        print(f"{name}: slowed by {statistics.mean(ratios):+.2%} (standard error {error:.2%})")
    start = time.perf_counter()
    subprocess.run([*GPUYARD, "profile", "--", "true"], stdout=subprocess.DEVNULL, check=True)
    print(f"start and report, around the job: {time.perf_counter() - start:.2f} s")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (activity, verdicts, overhead)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    args = parser.parse_args()
    print(torch.cuda.get_device_name(0), SMS, "SMs, PyTorch", torch.__version__)
    for part in args.parts:
        print(f"\n== {part}")
        parts[part]()
