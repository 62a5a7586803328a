"""Six model servers in a third of the memory that they need, woken by their requests.

    python benchmarks/swapping.py [REQUESTS]

Needs a GPU, PyTorch and `transformers[serving]`. It only runs CUDA work and a private
MPS daemon: no GPU setting is changed.
"""

import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from urllib.request import Request, urlopen

from jobs import JOBS

from gpuyard.backend import open_node
from gpuyard.host.leases import read_leases
from gpuyard.model.caps import soft_capacity_bytes
from gpuyard.model.gpu import Device
from gpuyard.model.units import GIB, MIB

os.environ |= {"GPUYARD_READ_ONLY": "1", "HF_HUB_OFFLINE": "1"}
RUN = (sys.executable, "-m", "gpuyard", "run", "--soft")
SERVERS, FIRST_PORT, CAP_BYTES, ROOM_BYTES = 6, 8700, 5632 * MIB, 9728 * MIB
# It takes the rest of the GPU for real, so that the room is no larger than its lease leaves.
FILLER = """
import os, sys, torch
size = int(os.environ["GPUYARD_MEMORY_BYTES"]) - (600 << 20)
taken = torch.empty(size, dtype=torch.uint8, device="cuda")
print("ready", flush=True), sys.stdin.read()
"""


def server_argv(number, folder):
    port = str(FIRST_PORT + number)
    if number == 0:
        serve = (sys.executable, "-m", "transformers.cli.transformers", "serve", folder)
        return (*serve, "--host", "127.0.0.1", "--port", port, "--log-level", "error")
    return sys.executable, JOBS / "language_server.py", port


def answer(number, folder):
    message = {"role": "user", "content": "w5 w6 w7"}
    body = {"model": folder, "messages": [message], "max_tokens": 4, "temperature": 0}
    url = f"http://127.0.0.1:{FIRST_PORT + number}/v1/chat/completions"
    headers = {"Content-Type": "application/json"}
    with urlopen(Request(url, json.dumps(body).encode(), headers), timeout=120) as response:
        return json.load(response)["choices"][0]["message"]["content"]


def first_answer(process, number, folder):
    while process.poll() is None:
        try:
            return answer(number, folder)
        except OSError as error:
            if not isinstance(getattr(error, "reason", None), ConnectionRefusedError):
                raise
            time.sleep(0.05)
    raise RuntimeError(f"server {number} has ended with {process.returncode}")


def started(stack, argv, **options):
    process = stack.enter_context(subprocess.Popen(argv, **options))
    stack.callback(process.terminate)
    return process


def cold_start(number, folder):
    """Without gpuyard: the time to its first answer, that answer, and the time of later ones."""
    with ExitStack() as stack:
        began = time.perf_counter()
        process = started(stack, server_argv(number, folder), stdout=subprocess.DEVNULL)
        text, start_s = first_answer(process, number, folder), time.perf_counter() - began
        return start_s, text, statistics.median(timed(number, folder)[0] for _ in range(5))


def timed(number, folder):
    began = time.perf_counter()
    text = answer(number, folder)
    return time.perf_counter() - began, text


def main(stack, log, requests):
    folder = stack.enter_context(tempfile.TemporaryDirectory())
    node, pool = stack.enter_context(open_node()), stack.enter_context(ThreadPoolExecutor(SERVERS))
    subprocess.run([sys.executable, JOBS / "random_chat_model.py", folder, "11"], check=True)
    colds = list(pool.map(cold_start, (0, 1), [folder] * 2))
    for name, (start_s, _, warm_s) in zip(("transformers serve", "the others"), colds, strict=True):
        print(f"{name}: a cold start takes {start_s:.1f} s, and a request {1000 * warm_s:.0f} ms")
    rest = f"{(soft_capacity_bytes(Device(node.gpu(0))) - ROOM_BYTES) // MIB}M"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    filler = started(stack, (*RUN, "--mem", rest, sys.executable, "-c", FILLER), **pipes)
    while not read_leases(node.host).all_holders:
        time.sleep(0.05)
    run = (*RUN, "--mem", f"{CAP_BYTES // MIB}M", "--wait", "--park-after", "0.5s", "--")
    servers = [
        started(stack, (*run, *server_argv(number, folder)), stdout=log, stderr=log)
        for number in range(SERVERS)
    ]
    try:
        list(pool.map(first_answer, servers, range(SERVERS), [folder] * SERVERS))
        assert filler.stdout.readline()
        time.sleep(3)
        parked = [one for one in read_leases(node.host).all_holders if not one.has_room]
        total = sum(one.host_bytes + one.kept_bytes for one in parked)
        print(f"{len(parked)} servers have {total / GIB:.1f} GiB, {total / ROOM_BYTES:.2f} rooms")
        order = random.Random(0).choices(range(SERVERS), k=requests)
        results = [timed(number, folder) for number in order]
    finally:
        log.seek(0)
        print(*(line for line in log if "gpuyard: " in line and "is parked" not in line), sep="")
    wrong = sum(text != colds[bool(n)][1] for n, (_, text) in zip(order, results, strict=True))
    cuts = statistics.quantiles((took for took, _ in results), n=100, method="inclusive")
    print(f"{requests} requests, {wrong} wrong: p50 {cuts[49]:.3f} s, p99 {cuts[98]:.3f} s")


if __name__ == "__main__":
    with tempfile.TemporaryFile("w+") as servers_log, ExitStack() as to_end:
        main(to_end, servers_log, int(sys.argv[1]) if sys.argv[1:] else 300)
