"""One worker of mps_workers.py. It reads `JOB SECONDS`, and answers `STEPS/S P99_MS`.

With `held_out` or `tuning` as its argument, it only lists the jobs of that group.
"""

import gc
import itertools
import sys
import time

import gpu_jobs
import torch
from held_out_jobs import HELD_OUT
from library_jobs import FROM_LIBRARIES
from ordinary_jobs import MISLEADING, ORDINARY, torch_job

GROUPS = {"held_out": HELD_OUT, "tuning": gpu_jobs.TUNING | FROM_LIBRARIES | ORDINARY}


def built(name):
    torch.cuda.empty_cache()
    launchers = gpu_jobs.TUNING | FROM_LIBRARIES | HELD_OUT
    if name not in launchers:
        return (ORDINARY | MISLEADING).get(name, torch_job(name))()
    launch = launchers[name]()
    return lambda: (launch(), torch.cuda.synchronize())


def timed(step, seconds):
    times = [time.perf_counter()]
    while len(times) < 2 or times[-1] - times[0] < seconds:
        step()
        times.append(time.perf_counter())
    took = sorted(end - start for start, end in itertools.pairwise(times))
    return len(took) / (times[-1] - times[0]), 1000 * took[int(0.99 * len(took))]


def work():
    current = step = None
    for line in sys.stdin:
        name, seconds = line.split()
        if name != current:
            current, step = name, None
            gc.collect()
            step = built(name)
            step(), step()
        print(*timed(step, float(seconds)), flush=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        print(*GROUPS[sys.argv[1]])
    else:
        work()
