"""Workers: processes that start side by side, and then do a named job when told to."""

import contextlib
import os
import subprocess
import sys
import tempfile

from jobs import JOBS

ALL_SMS, SIZES = 132, (16, 26, 32, 60, 64)  # of an H100 or H200, and of its MIG slices
WORKER = [sys.executable, JOBS / "worker.py"]


@contextlib.contextmanager
def mps_daemon():
    """The variables that reach a private daemon."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        env = os.environ | dict.fromkeys(
            ("CUDA_MPS_PIPE_DIRECTORY", "CUDA_MPS_LOG_DIRECTORY"), folder
        )
        subprocess.run(["nvidia-cuda-mps-control", "-d"], env=env, check=True)
        try:
            yield env
        finally:
            subprocess.run(["nvidia-cuda-mps-control"], input=b"quit\n", env=env, timeout=30)


def capped(env, sms):
    """MPS's own cap, with no help from gpuyard."""
    return env | {"CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": f"{100 * (sms + 0.5) / ALL_SMS:.2f}"}


class Worker:
    def __init__(self, prefix=(), env=os.environ):
        self.process = subprocess.Popen(
            [*prefix, *WORKER],
            env=env | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def send(self, job, seconds):
        print(job, seconds, file=self.process.stdin, flush=True)

    def answer(self):
        """The steps a second and the 99th percentile in milliseconds of what was last sent."""
        rate, p99_ms = map(float, self.process.stdout.readline().split())
        return rate, p99_ms


def at_once(workers, job, seconds):
    for worker in workers:
        worker.send(job, seconds)
    return [worker.answer() for worker in workers]


def workers_at(env, sizes):
    """One with the whole GPU and no MPS, and one for each size under the daemon of `env`."""
    return {ALL_SMS: Worker()} | {sms: Worker(env=capped(env, sms)) for sms in sizes}


def rate_alone(worker, job, seconds):
    """Always on the same CPU, since a launch-bound job's rate is that of its CPU."""
    cpus = os.sched_getaffinity(0)
    os.sched_setaffinity(worker.process.pid, {max(cpus)})
    ((rate, _),) = at_once([worker], job, seconds)
    os.sched_setaffinity(worker.process.pid, cpus)
    return rate


def close(workers):
    for worker in workers:
        worker.process.stdin.close()
    for worker in workers:
        worker.process.wait()


def job_names(group):
    """The jobs of `held_out` or `tuning`. A worker lists them, since that imports PyTorch."""
    return subprocess.check_output([*WORKER, group], text=True).split()
