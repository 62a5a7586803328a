"""Starting and stopping 100 replicas on the simulator, and planning 100 recorded workloads.

    python benchmarks/replicas.py [up] [restart] [fit]

Each time is the whole command's, in a new process. The peer of `up` is the same commands started
and ended by hand, with no lease, cap or log. The peer of `fit` is the same file with each
recording's size written out.
"""

import argparse
import json
import os
import random
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from gpuyard.model.catalog import MODELS
from gpuyard.model.units import GIB, MIB
from gpuyard.profile.recording.records import DeviceInfo, End, Header, Point, append
from gpuyard.sim.loads import LOADS

REPLICAS, FIRST_PORT, ROUNDS = 100, 18200, 3
GPUYARD = (sys.executable, "-m", "gpuyard", "--sim", "dgx-h100")
SERVER = "import socket, signal; s = socket.create_server(('127.0.0.1', {port})); signal.pause()"
CASES = {
    "sleepers on 3 GPUs": {"memory": "1G", "command": ["sleep", "600"]},
    "servers on 8 GPUs": {
        "memory": "5500M",
        "sms": 10,
        "port": FIRST_PORT,
        "command": [sys.executable, "-S", "-c", SERVER],
    },
}


def timed(*arguments):
    began = time.perf_counter()
    done = subprocess.run([*GPUYARD, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return time.perf_counter() - began, done.stdout


def saved(path, workloads):
    path.write_text(json.dumps({"version": "v1", "workloads": workloads}))
    return path


def accepts(port):
    with socket.socket() as connection:
        return not connection.connect_ex(("127.0.0.1", port))


def by_hand(keys):
    ports, began = range(FIRST_PORT, FIRST_PORT + REPLICAS), time.perf_counter()
    commands = ([word.replace("{port}", str(port)) for word in keys["command"]] for port in ports)
    processes = list(map(subprocess.Popen, commands))
    for port in ports if "port" in keys else ():
        while not accepts(port):
            time.sleep(0.01)
    started = time.perf_counter()
    for process in processes:
        process.terminate()
    for process in processes:
        process.wait()
    return started - began, time.perf_counter() - started


def by_up(file):
    try:
        start_s, _ = timed("up", file, "--soft", "--detach")
        holders = json.loads(timed("queue", "--json")[1])["holders"]
        assert [one["phase"] for one in holders] == ["ready"] * REPLICAS
    finally:
        stop_s, _ = timed("down", file)
    assert not json.loads(timed("queue", "--json")[1])["holders"]
    return start_s, stop_s


def up(folder):
    for name, keys in CASES.items():
        file = saved(folder / "up.yaml", [{"name": "a", "replicas": REPLICAS, **keys}])
        rounds = [(*by_up(file), *by_hand(keys)) for _ in range(ROUNDS)]
        start_s, stop_s, peer_start_s, peer_stop_s = map(
            statistics.median, zip(*rounds, strict=True)
        )
        print(
            f"{REPLICAS} {name}: up {start_s:.1f} s (target 10), {start_s / peer_start_s:.0f} "
            f"times by hand; down {stop_s:.1f} s (target 5), {stop_s / peer_stop_s:.0f} times"
        )


def restart(folder):
    """From SIGKILL until its port accepts again. A job waits for its GPU throughout."""
    command = CASES["servers on 8 GPUs"]["command"]
    keys = {"gpus": 1, "port": FIRST_PORT, "command": command, "replicas": ROUNDS}
    file, backs = saved(folder / "restart.yaml", [{"name": "a", **keys}]), []
    timed("up", file, "--detach")
    waiter = subprocess.Popen(
        [*GPUYARD, "run", f"--gpus={8 - ROUNDS + 1}", "--wait", "true"], stderr=subprocess.PIPE
    )
    try:
        assert b"Waiting" in waiter.stderr.readline()
        for holder in json.loads(timed("queue", "--json")[1])["holders"]:
            began, port = time.perf_counter(), FIRST_PORT + holder["replica"]
            os.kill(holder["pid"], signal.SIGKILL)
            for state in (False, True):
                while accepts(port) != state:
                    time.sleep(0.01)
            backs.append(time.perf_counter() - began)
    finally:
        timed("down", file)
        waiter.communicate()
    print(f"a killed replica is back within {max(backs):.2f} s (target 5)")


def record(path, draw):
    """A minute of a job that is a measured load, scaled down by a share of its own."""
    model, load = MODELS["h100"], LOADS[draw.choice(["narrow", "starved", "one-block"])]
    total, used, share = model.memory_mib * MIB, draw.randint(2, 20) * GIB, draw.uniform(0.3, 1)
    names = {"name": model.name, "gpu_name": model.name, "profiles": model.profiles}
    sizes = {"sm_count": 132, "memory_bytes": total, "gpu_memory_bytes": total}
    held = {"memory_used_bytes": used, "memory_total_bytes": total, "job_memory_bytes": used}
    percents = {"gpu_util": load.gpu_util, "gr_active": load.graphics, "sm_active": load.sm}
    percents |= {"sm_occupancy": load.occupancy, "dram_active": load.dram}
    percents |= {"tensor_active": load.tensor, "fp32_active": load.fp32}
    counters = {name: share * percent / 100 for name, percent in percents.items()}
    with path.open("wb") as file:
        append(
            file,
            [
                Header(subject="job", host="lab", simulated=True, started=1e9, command=("job",)),
                DeviceInfo(device="0", **names, **sizes),
                *(
                    Point(device="0", time=1e9 + at, seconds=1, job_processes=1, **counters, **held)
                    for at in range(1, 61)
                ),
                End(time=1e9 + 60, exit_code=0),
            ],
        )


def fit(folder):
    for count in (12, 30, 100):
        for seed in range(ROUNDS):
            draw, workloads = random.Random(seed), []
            for number in range(count):
                record(folder / f"{number}.jsonl", draw)
                keys = {"replicas": draw.randint(1, 3), "max-slowdown": draw.choice([1.2, 1.5, 2])}
                workloads.append({"name": f"w{number}", "recording": f"{number}.jsonl", **keys})
            flags = ("--soft", "--gpus", 3 * count, "--json")
            took_s, out = timed("fit", saved(folder / "fit.yaml", workloads), *flags)
            plan = json.loads(out)
            sizes = {one["name"]: one for one in plan["assignments"]}
            written = [
                {"name": one["name"], "replicas": one["replicas"]}
                | {
                    "memory": f"{sizes[one['name']]['memory_bytes'] * 9 // 10 // MIB}M",
                    "sms": sizes[one["name"]]["sms"],
                }
                for one in workloads
            ]
            peer_s, _ = timed("fit", saved(folder / "written.yaml", written), *flags)
            print(
                f"{count} workloads, seed {seed}: {took_s:.2f} s (target 3), {took_s / peer_s:.1f} "
                f"times with sizes written out; {plan['gpus_used']} GPUs, "
                f"{'proven' if plan['optimal'] else 'not proven'} optimal"
            )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (up, restart, fit)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["GPUYARD_STATE_DIR"] = scratch
        for part in parser.parse_args().parts:
            parts[part](Path(scratch))
