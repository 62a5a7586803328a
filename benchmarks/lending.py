"""What a background job costs a server, and gains. Needs a GPU of 80 GB, PyTorch and transformers.

    python benchmarks/lending.py [gate] [peers] [way]

The second user is `nobody`, and needs root. It only runs CUDA work and a private MPS daemon: no
GPU setting is changed.
"""

import argparse
import atexit
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import accumulate, pairwise

from jobs import JOBS

from gpuyard.host.host import real_host
from gpuyard.host.leases import read_leases
from gpuyard.model.units import GIB
from gpuyard.run.lending.choice import BACKGROUND_SMS

os.environ["GPUYARD_READ_ONLY"] = "1"
RUN = (sys.executable, "-m", "gpuyard", "run")
SERVER = (sys.executable, str(JOBS / "lending_jobs.py"), "server")
TRAINER = (sys.executable, str(JOBS / "lending_jobs.py"), "trainer")
SOFT_SERVER, SOFT_TRAINER = (*RUN, "--soft", "--mem", "6G"), (*RUN, "--soft", "--mem", "18G")
BACKGROUND = (*RUN, "--background", "--mem", "18G")
LOAD = 0.25
WHOLE_GPU_JOB = """
import ctypes
cuda, made, free, total = ctypes.CDLL("libcuda.so.1"), *(ctypes.c_size_t() for _ in range(3))
print("started", flush=True)
cuda.cuInit(0), cuda.cuDevicePrimaryCtxRetain(ctypes.byref(made), 0), cuda.cuCtxSetCurrent(made)
cuda.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
exit(cuda.cuMemAlloc_v2(ctypes.byref(made), ctypes.c_size_t(total.value - (3 << 30))))
"""
FOLDER = tempfile.TemporaryDirectory()


class Job:
    """One of jobs/lending_jobs.py."""

    def __init__(self, *argv, user=None, **env):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        self.said = os.path.join(FOLDER.name, str(len(os.listdir(FOLDER.name))))
        with open(self.said, "w") as said:
            self.process = subprocess.Popen(
                argv, user=user, env=os.environ | env, stderr=said, **pipes
            )
        atexit.register(end, self)

    def line(self):
        if not (line := self.process.stdout.readline()):
            raise RuntimeError(f"{self.process.args} ended: {self.told()[-2000:]}")
        return line

    def told(self):
        with open(self.said) as said:
            return said.read()

    def await_lease(self):
        while "Running on" not in self.told() and self.process.poll() is None:
            time.sleep(0.05)
        return self

    def ask(self, question):
        print(json.dumps(question), file=self.process.stdin)
        return json.loads(self.line())

    def begin(self):
        print("null", file=self.process.stdin)

    def stop(self):
        print(file=self.process.stdin)
        return json.loads(self.line())


def end(*jobs):
    for job in jobs:
        job.process.stdin.close()
    for job in jobs:
        job.process.wait(60)


def steps_between(ends, began, ended):
    """With the parts of the two steps that lie across the edges."""
    return sum(max(0, min(b, ended) - max(a, began)) / (b - a) for a, b in pairwise(ends))


def rate_of(trainer, steps=30):
    ends = trainer.ask(steps + 3)[0][2:]
    return steps / (ends[-1] - ends[0])


def service_s(server, kind, count=15):
    return statistics.median(took for took, _ in server.ask([kind, [0] * count]))


def beside(server, trainer, kind, arrivals):
    """The requests' times, and the steps that the trainer took in how long."""
    trainer.begin()
    time.sleep(0.25)
    began = time.monotonic()
    times = server.ask([kind, arrivals])
    ended = time.monotonic()
    time.sleep(0.05)
    return times, steps_between(trainer.stop()[0], began, ended), ended - began


def arrival_blocks(each_s, count, blocks):
    """At random. Each block is stretched so that its load is exactly the one that is meant."""
    draw = random.Random(0)
    for _ in range(blocks):
        times = list(accumulate(draw.expovariate(1) for _ in range(count // blocks)))
        yield [at * (len(times) / LOAD - 1) * each_s / times[-1] for at in times]


def quantile(times, share, queued=False):
    return sorted(one[queued] for one in times)[int(share * len(times))]


def compare(server, trainers, kind, count, full_rate, baseline=None):
    """In blocks, each with the same arrivals for the server alone and beside every trainer."""
    baseline = baseline or server
    alone, shared = [], {name: [] for name in trainers}
    for arrivals in arrival_blocks(service_s(baseline, kind), count, blocks=min(6, count // 30)):
        alone += baseline.ask([kind, arrivals])
        for name, trainer in trainers.items():
            shared[name].append(beside(server, trainer, kind, arrivals))
    p50, p99 = (1000 * quantile(alone, share) for share in (0.5, 0.99))
    print(f"{kind}, {len(alone)} requests alone: p50 {p50:.2f} ms, p99 {p99:.2f} ms")
    for name, blocks in shared.items():
        times = [one for block in blocks for one in block[0]]
        p50, p99, queued_p50, queued_p99 = (
            quantile(times, share, queued) / quantile(alone, share, queued)
            for queued in (False, True)
            for share in (0.5, 0.99)
        )
        rate = sum(block[1] for block in blocks) / sum(block[2] for block in blocks)
        print(
            f"  {name}: p50 {p50:.3f}, p99 {p99:.3f}; with the queue {queued_p50:.3f}, "
            f"{queued_p99:.3f}; training {rate / full_rate:.3f}; the server was busy for "
            f"{sum(took for took, _ in times) / sum(block[2] for block in blocks):.3f}"
        )


def lone_cost(lender, plain, kind, count):
    """In turns, as the mean of the rounds' ratios."""
    costs = [service_s(lender, kind, count) / service_s(plain, kind, count) - 1 for _ in range(10)]
    error = statistics.stdev(costs) / len(costs) ** 0.5
    return f"{kind} {statistics.mean(costs):+.2%} (standard error {error:.2%})"


def gate():
    """A job without gpuyard would make the background give way, so it runs first and alone."""
    lender = Job(*SOFT_SERVER, "--lend", *SERVER).await_lease()
    plain = Job(*SOFT_SERVER, *SERVER)
    full = Job(*TRAINER)
    share = Job(*SOFT_TRAINER, "--sms", f"{BACKGROUND_SMS.amount}%", *TRAINER)
    for job in (lender, plain, full, share):
        job.line()
    full_rate, share_rate = rate_of(full), rate_of(share)
    print(f"training alone: {full_rate:.2f} steps/s, and {share_rate:.2f} on {BACKGROUND_SMS}")
    kinds = {"decoding": 3, "short": 100, "eager": 3}
    costs = (lone_cost(lender, plain, kind, count) for kind, count in kinds.items())
    print(f"--lend costs a lone server: {', '.join(costs)}")
    end(plain, full, share)

    trainers = {"one user": Job(*BACKGROUND, *TRAINER)}
    if os.geteuid() == 0:
        os.chmod(home := tempfile.mkdtemp(), 0o777)
        trainers["two users"] = Job(*BACKGROUND, *TRAINER, user="nobody", HOME=home)
    for job in trainers.values():
        job.line()
    time.sleep(3)
    for (name, job), peer_rate in zip(trainers.items(), (share_rate, full_rate), strict=False):
        print(f"beside an idle lender, {name}: {rate_of(job) / peer_rate:.3f} of its rate")
    compare(lender, trainers, "decoding", 300, full_rate)
    compare(lender, trainers, "short", 600, full_rate)
    compare(lender, {"one user": trainers["one user"]}, "eager", 60, full_rate)
    compare(lender, trainers, "unsynchronized", 30, full_rate)
    if any("is parked" in job.told() for job in trainers.values()):
        raise RuntimeError(f"a trainer was parked: {[job.told() for job in trainers.values()]}")
    end(lender, *trainers.values())


def peers():
    """Each is compared with a server that has the whole GPU."""
    pairs = {
        "MPS with priority": (
            Job(*SOFT_SERVER, *SERVER),
            Job(*SOFT_TRAINER, *TRAINER, CUDA_MPS_CLIENT_PRIORITY="1"),
        ),
        "soft slices of 25% and 75%": (
            Job(*SOFT_SERVER, "--sms", "25%", *SERVER),
            Job(*SOFT_TRAINER, "--sms", "75%", *TRAINER),
        ),
        "time-slicing": (whole := Job(*SERVER), full := Job(*TRAINER)),
    }
    jobs = [job for pair in pairs.values() for job in pair]
    for job in jobs:
        job.line()
    full_rate = rate_of(full)
    for name, (server, trainer) in pairs.items():
        compare(server, {name: trainer}, "decoding", 30, full_rate, whole)
        compare(server, {name: trainer}, "short", 300, full_rate, whole)
    end(*jobs)


def whole_gpu_start_s():
    """The job takes all but 3 GiB of the memory."""
    began = time.monotonic()
    job = Job(*RUN, "--gpus", "1", sys.executable, "-c", WHOLE_GPU_JOB)
    job.line()
    start_s = time.monotonic() - began
    if code := job.process.wait():
        raise RuntimeError(f"a whole-GPU job could not have its memory: error {code}")
    return start_s


def pinned_gib():
    """What the background job has ready on the host."""
    (holder,) = read_leases(real_host()).all_holders
    return (holder.memory_bytes - holder.pinning_bytes) / GIB


def way():
    """The peer is the same whole-GPU job on an idle GPU."""
    trainer = Job(*BACKGROUND, *TRAINER, "exact")
    trainer.line(), trainer.begin()
    starts, pinned = [], []
    for _ in range(5):
        time.sleep(4)
        pinned.append(pinned_gib())
        starts.append(whole_gpu_start_s())
    time.sleep(3)
    ends, digest = trainer.stop()
    end(trainer)
    twin = Job(*TRAINER, "exact")
    twin.line()
    is_same = twin.ask(len(ends))[1] == digest
    end(twin)
    print(f"the whole-GPU jobs started after {', '.join(f'{start:.2f}' for start in starts)} s")
    print(f"the training had pinned {', '.join(f'{gib:.1f}' for gib in pinned)} GiB by then")
    print(f"on an idle GPU, one starts after {whole_gpu_start_s():.2f} s")
    print(
        f"training gave way {trainer.told().count('to give way')} times in {len(ends)} steps, and "
        f"its weights are {'identical to' if is_same else 'DIFFERENT from'} an undisturbed run's"
    )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (gate, peers, way)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    for part in parser.parse_args().parts:
        print(f"\n== {part}", flush=True)
        parts[part]()
