"""What parking costs, and whether it is harmless. Needs a GPU, nvcc, PyTorch, JAX and CuPy.

    python benchmarks/parking.py [wake] [identical] [overhead]

IN_CONTAINER may have the flags of `run` for an image that has this Python and this checkout.
It only runs CUDA work and a private MPS daemon: no GPU setting is changed.
"""

import argparse
import ctypes
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import cache
from queue import Queue

from jobs import JOBS

from gpuyard.host.host import real_host
from gpuyard.host.leases import read_leases
from gpuyard.model.units import GIB, MIB
from gpuyard.run.parking.room import ask

os.environ["GPUYARD_READ_ONLY"] = "1"
RUN = (sys.executable, "-m", "gpuyard", "run")
# A turn is 10 s or more. These keepers give it up at once, to park a job at work ten times.
HASTY_RUN = (
    *(sys.executable, "-c"),
    "import gpuyard.run.parking.rules as rules; rules._turn_s = lambda state: 0\n"
    "from gpuyard.cli.start import start; start()",
    "run",
)
PINNED_COPY = """
import sys, torch
host = torch.empty(8 << 30, dtype=torch.uint8, pin_memory=True)
device = torch.empty_like(host, device="cuda")
print("ready", flush=True)
for line in sys.stdin:
    device.copy_(host, non_blocking=True), torch.cuda.synchronize()
    print(1, "-", flush=True)
"""
FOLDER = tempfile.TemporaryDirectory()


class Job:
    """One that answers as those of jobs/parked_jobs.py do."""

    def __init__(self, *argv, **env):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        self.process = subprocess.Popen(argv, text=True, bufsize=1, env=os.environ | env, **pipes)
        self.parkings, self.said = Queue(), []
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self):
        for line in self.process.stderr:
            (self.parkings.put if "is parked" in line else self.said.append)(line)

    def answer(self):
        if not (line := self.process.stdout.readline()):
            time.sleep(0.5)
            raise RuntimeError(f"{self.process.args[-2:]} ended: {''.join(self.said)[-1500:]}")
        return line.split()

    def begin(self, steps=1, seconds=0):
        print(steps, seconds, file=self.process.stdin)

    def do(self, steps=1, seconds=0):
        self.begin(steps, seconds)
        return self.answer()

    @property
    def lease(self):
        holders = read_leases(real_host()).all_holders
        return next(one for one in holders if one.starter == self.process.pid)

    def await_parking(self):
        deadline = time.monotonic() + 30
        while (lease := self.lease).state != "parked":
            if time.monotonic() > deadline:
                raise RuntimeError(f"it is not parked: {''.join(self.said)[-1500:]}")
            time.sleep(0.03)
        return lease

    def end(self):
        self.process.stdin.close()
        return self.process.wait(30)


def python_job(*words):
    return sys.executable, str(JOBS / "parked_jobs.py"), *words


@cache
def cuda_job():
    flags = ("-O2", "-arch=native", "--default-stream=per-thread", "-o", f"{FOLDER.name}/job")
    subprocess.run(["nvcc", *flags, JOBS / "parked_job.cu"], check=True)
    return f"{FOLDER.name}/job"


def timed(action):
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def wake_times(job):
    times = []
    for _ in range(7):
        lease = job.await_parking()
        times.append(timed(job.do))
    return times, lease


def checkpoint_times(job):
    """Out to the host, and back to its first answer."""
    cuda, pid = ctypes.CDLL("libcuda.so.1"), job.process.pid
    cuda.cuInit(0)

    def steps(*names):
        for name in names:
            if error := getattr(cuda, f"cuCheckpointProcess{name}")(pid, (ctypes.c_char * 64)()):
                raise RuntimeError(f"{name} gave {error}")

    out_s = timed(lambda: steps("Lock", "Checkpoint"))
    return out_s, timed(lambda: (steps("Restore", "Unlock"), job.do()))


def wake():
    """All start side by side, and are measured in turn."""
    began, plain = time.perf_counter(), Job(*python_job("tensors"))
    parkable = ("--mem", "10G", "--park-after", "0.2s", *python_job("tensors"))
    expandable = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    jobs = {
        "without MPS": Job(*RUN, "--share", *parkable),
        "under MPS, expandable segments": Job(*RUN, "--soft", *parkable, **expandable),
    }
    copier = Job(sys.executable, "-c", PINNED_COPY)
    plain.answer()
    print(f"a restart, which loads no file: {time.perf_counter() - began:.2f} s")
    for job in jobs.values():
        job.answer(), job.await_parking()
    copier.answer()
    copy_s = statistics.median(timed(copier.do) for _ in range(5))
    print(f"a pinned copy of 8 GiB: {copy_s:.3f} s, so the bound is {1.5 * copy_s + 0.05:.3f} s")
    for name, job in jobs.items():
        times, lease = wake_times(job)
        print(
            f"parked, {name}: answers in {statistics.median(times):.3f} s, at worst "
            f"{max(times):.3f} s; {lease.host_bytes / GIB:.2f} GiB moved, "
            f"{lease.kept_bytes // MIB} MiB kept"
        )
        job.await_parking()
    print("the driver's checkpoint: {:.2f} s out, {:.2f} s back".format(*checkpoint_times(plain)))
    for job in (plain, copier, *jobs.values()):
        job.process.stdin.close()


def compare(kind, *flags):
    """Ten parkings at rest and ten at work. Then a twin without gpuyard takes the same steps."""
    argv = (cuda_job(),) if kind == "cuda" else python_job(kind)
    size = ("--mem", "8G" if kind == "workers" else "4G") if flags else ()
    share = {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.03"}
    own = {} if "--soft" in flags else share
    job = Job(*HASTY_RUN, *flags, *size, "--park-after", "0.3s", *argv, **own)
    answers, at_work = [], 0
    job.answer()
    while at_work < 10 and job.parkings.qsize() < 60:
        lease = job.await_parking()
        answers.append(job.do())
        job.begin(seconds=0.4)
        time.sleep(0.1)
        with ask(real_host(), job.lease, b"turn") or nullcontext():
            time.sleep(0.1)
        answers.append(job.answer())
        at_work = sum("turn" in line.partition(".")[0] for line in list(job.parkings.queue))
    job.await_parking()
    code, twin = job.end(), Job(*argv, **share)
    twin.answer()
    same = [twin.do(steps) for steps, _ in answers] == answers
    return (
        f"{'identical' if same else 'DIFFERENT'} after {job.parkings.qsize()} parkings, {at_work} "
        f"at work; {lease.host_bytes // MIB} MiB moved, {lease.kept_bytes // MIB} MiB kept; "
        f"exit {code or twin.end()}"
    )


def identical():
    """The job that has the whole GPU runs alone, and the others side by side."""
    cuda_job()
    kinds = ("training", "expandable", "graph", "jax", "cupy", "cuda", "workers")
    cases = [(kind, "--soft") for kind in kinds] + [("training", "--share"), ("jax", "--share")]
    if container := shlex.split(os.environ.get("IN_CONTAINER", "")):
        cases += [("training", "--soft", *container), ("cupy", "--share", *container)]

    def one(case):
        try:
            outcome = compare(*case)
        except (RuntimeError, subprocess.TimeoutExpired) as error:
            outcome = f"FAILED: {error}"
        print(f"{' '.join(case[:3])}: {outcome}", flush=True)

    one(("training",))
    with ThreadPoolExecutor(len(cases)) as pool:
        list(pool.map(one, cases))


def overhead():
    """Processes differ among themselves, so each side has many, in turns on one CPU."""
    kinds = {"plain CUDA": (cuda_job(), "launches"), "PyTorch": python_job("launches")}
    sides, run = (("--park-after", "1h"), ()), (*RUN, "--share", "--mem", "1G")
    for name, argv in kinds.items():
        every = [Job(*run, *side, *argv) for _ in range(24) for side in sides]
        for job in every:
            job.answer()
            os.sched_setaffinity(job.lease.pid, {max(os.sched_getaffinity(0))})
        rounds = [[int(job.do(seconds=0.03)[0]) for job in every] for _ in range(10)]
        rates = [statistics.median(own) * 100 / 0.03 for own in zip(*rounds, strict=True)]
        losses = [1 - ours / peer for ours, peer in zip(rates[::2], rates[1::2], strict=True)]
        print(
            f"{name}, {statistics.mean(rates[1::2]):,.0f} launches a second: loses "
            f"{statistics.mean(losses):+.1%} (standard error "
            f"{statistics.stdev(losses) / len(losses) ** 0.5:.1%})"
        )
        for job in every:
            job.process.stdin.close()
        for job in every:
            job.process.wait(60)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (wake, identical, overhead)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    for part in parser.parse_args().parts:
        print(f"\n== {part}", flush=True)
        parts[part]()
