"""What waiting and keeping cost: 200 waiters, and the keepers of 100 idle jobs.

python benchmarks/queueing.py [--peer SRC] [--real] [waiters|keepers]

The peer is the `src` folder of another checkout of gpuyard. Without `--real`, the node is a
simulated DGX H100. With it, the jobs are `sleep`s that share the node's GPUs.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from itertools import pairwise

import psutil

WAITERS, KEEPERS, HANDOVERS, AT_REST_S = 200, 100, 20, 30
STAMP = ("date", "+%s.%N")


class Version:
    """One gpuyard, on a node of its own."""

    def __init__(self, source, real, state):
        self.argv = [sys.executable, "-m", "gpuyard", *([] if real else ["--sim", "dgx-h100"])]
        self.env = {**os.environ, "GPUYARD_STATE_DIR": state, "GPUYARD_READ_ONLY": "1"}
        if source:
            self.env["PYTHONPATH"] = os.pathsep.join([source, os.environ.get("PYTHONPATH", "")])
        self.started = []

    def start(self, *words):
        """It has said its first line: that it runs, or waits."""
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        process = subprocess.Popen([*self.argv, "run", *words], env=self.env, text=True, **pipes)
        self.started.append(process)
        if (said := process.stderr.readline()).startswith("error"):
            sys.exit(said + process.stderr.read())
        return process

    def queue(self):
        began = time.perf_counter()
        state = json.loads(subprocess.check_output([*self.argv, "queue", "--json"], env=self.env))
        return state, time.perf_counter() - began

    def processes(self):
        roots = [psutil.Process(one.pid) for one in self.started if one.poll() is None]
        return [*roots, *(child for root in roots for child in root.children(recursive=True))]

    def cores_at_rest(self):
        """Of all its processes, and of those that they have waited for."""
        time.sleep(5)
        processes = self.processes()
        before, began = sum(sum(one.cpu_times()[:4]) for one in processes), time.monotonic()
        time.sleep(AT_REST_S)
        used_s = sum(sum(one.cpu_times()[:4]) for one in processes) - before
        return used_s / (time.monotonic() - began)


@contextmanager
def version(source, real):
    with tempfile.TemporaryDirectory() as state:
        one = Version(source, real, state)
        try:
            yield one
        finally:
            for process in reversed(one.processes()):
                with suppress(psutil.Error):
                    process.kill()
            for process in one.started:
                process.communicate()


def waiters(one, count):
    """Each job ends when its input is closed, and prints the time at both ends."""
    job = ("--wait", "--device", "0", "sh", "-c", '"$@"; cat; "$@"', "sh", *STAMP)
    runs = [one.start(*job) for _ in range(count + 1)]
    assert len(one.queue()[0]["waiting"]) == count
    figures = {"cores at rest": one.cores_at_rest()}
    figures["queue, s"] = statistics.median(one.queue()[1] for _ in range(5))
    runs[0].stdout.readline()
    gaps = []
    for ending, following in pairwise(runs[: HANDOVERS + 1]):
        time.sleep(1)
        ending.stdin.close()
        ending.stdin = None
        freed = float(ending.stdout.readline())
        gaps.append(float(following.stdout.readline()) - freed)
    return figures | {"handover, median s": statistics.median(gaps), "longest s": max(gaps)}


def keepers(one, flags):
    for _ in range(KEEPERS):
        one.start(*flags, "sleep", "3600")
    assert len(one.queue()[0]["holders"]) == KEEPERS
    return {"cores at rest": one.cores_at_rest()}


def compare(title, measure, argument, options):
    with version(None, options.real) as one:
        ours = measure(one, argument)
    theirs = {}
    if options.peer:
        with version(options.peer, options.real) as one:
            theirs = measure(one, argument)
    for name, value in ours.items():
        against = f" against {theirs[name]:.3f}, ratio {value / theirs[name]:.3f}" if theirs else ""
        print(f"{title}, {name}: {value:.3f}{against}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--peer")
    parser.add_argument("--real", action="store_true")
    parser.add_argument("--waiters", type=int, default=WAITERS)
    parser.add_argument("parts", nargs="*", default=["waiters", "keepers"])
    options = parser.parse_args()
    if "waiters" in options.parts:
        compare(f"{options.waiters} waiters", waiters, options.waiters, options)
    if "keepers" in options.parts:
        for kind in ("--share", "--soft"):
            compare(f"{KEEPERS} keepers, {kind}", keepers, (kind, "--mem", "256M"), options)
