"""The whole loop on one GPU: three model servers through `try`, `fit --soft` and `up`.

    python benchmarks/serving.py [--keep DIR]

It fills the GPU with replicas, loads all at once, and compares them with the same replicas
time-sliced, at each of three allowed slowdowns. Needs PyTorch. It runs CUDA jobs under a private
MPS daemon, and changes no setting.
"""

import argparse
import itertools
import json
import os
import shlex
import signal
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from jobs import JOBS

GPUYARD = [sys.executable, "-m", "gpuyard"]
SERVER = [sys.executable, str(JOBS / "model_server.py")]
MODELS = {"vision": "resnet_served", "embed": "prefill_small_graph", "chat": "chat_small"}
PORTS = {name: 18000 + 100 * number for number, name in enumerate(MODELS)}
ALLOWED = (1.5, 1.75, 2)
os.environ["GPUYARD_READ_ONLY"] = "1"


def measure(folder, name):
    port = str(PORTS[name])
    options = [
        "-o",
        folder / f"{name}.jsonl",
        "--max-slowdown",
        str(min(ALLOWED)),
        "--duration",
        "1.5",
    ]
    options += [
        "--load",
        shlex.join([*SERVER, "load", port, "60"]),
        "--rate",
        r"([\d.]+) requests/s",
    ]
    argv = [*GPUYARD, "try", *options, "--", *SERVER, "serve", MODELS[name], port]
    subprocess.run(argv, check=True)


def write_workloads(file, replicas, allowed):
    workloads = [
        {"name": name, "replicas": count, "recording": f"{name}.jsonl", "max-slowdown": allowed}
        | {"command": [*SERVER, "serve", MODELS[name], "{port}"], "port": PORTS[name]}
        for name, count in replicas.items()
    ]
    file.write_text(json.dumps({"version": "v1", "workloads": workloads}))


def fits(file, replicas, allowed):
    write_workloads(file, replicas, allowed)
    plan = subprocess.run([*GPUYARD, "fit", "--soft", "--gpus", "1", file], capture_output=True)
    return plan.returncode == 0


def fill_one_gpu(file, allowed):
    """One more replica of each in turn, while they fit. None if one of each is too many."""
    replicas, full = dict.fromkeys(MODELS, 1), set()
    if not fits(file, replicas, allowed):
        return None
    for name in itertools.cycle(MODELS):
        if len(full) == len(MODELS):
            break
        if name not in full and fits(file, replicas | {name: replicas[name] + 1}, allowed):
            replicas[name] += 1
        else:
            full.add(name)
    write_workloads(file, replicas, allowed)
    return [(name, PORTS[name] + n) for name, count in replicas.items() for n in range(count)]


def loaded(replicas, seconds):
    argvs = ([*SERVER, "load", str(port), str(seconds)] for _, port in replicas)
    clients = [subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) for argv in argvs]
    results = [json.loads(client.communicate()[0].splitlines()[-1]) for client in clients]
    return dict(zip(replicas, results, strict=True))


def on_soft_slices(file, replicas):
    argv = [*GPUYARD, "up", "--soft", file]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as up:
        try:
            ready = 0
            while ready < len(replicas) and (line := up.stdout.readline()):
                print(line, end="")
                ready += line.endswith("| ready\n")
            if ready < len(replicas):
                sys.exit("`up` ended before its replicas were ready.")
            return loaded(replicas, 5)
        finally:
            up.send_signal(signal.SIGINT)
            up.communicate()


def time_sliced(replicas):
    """All at once; and before that, each model with the GPU to itself."""
    argvs = ([*SERVER, "serve", MODELS[name], str(port)] for name, port in replicas)
    servers = [subprocess.Popen(argv, stdout=subprocess.PIPE) for argv in argvs]
    try:
        for server in servers:
            server.stdout.readline()
        alone = {name: loaded([(name, port)], 2)[name, port] for name, port in PORTS.items()}
        return alone, loaded(replicas, 5)
    finally:
        for server in servers:
            server.terminate()
            server.wait()


def show(replicas, allowed, alone, sliced, soft):
    print(
        "\nmodel   replicas | alone: /s, p99 | time-sliced: /s, p99 | soft: /s, p99, worst slowdown"
    )
    gains = []
    for name in MODELS:
        own = [one for one in replicas if one[0] == name]
        rates = [sum(results[one]["rate"] for one in own) for results in (sliced, soft)]
        p99s = [max(results[one]["p99_ms"] for one in own) for results in (sliced, soft)]
        worst = alone[name]["rate"] / min(soft[one]["rate"] for one in own)
        gains.append(rates[1] / rates[0])
        print(
            f"{name:7} {len(own):8} | {alone[name]['rate']:5.0f} {alone[name]['p99_ms']:5.2f} ms |"
            f" {rates[0]:10.0f} {p99s[0]:6.2f} ms | {rates[1]:5.0f} {p99s[1]:5.2f} ms {worst:.2f}",
            "within" if worst <= 1.1 * allowed else "OVER",
            f"10% of {allowed}",
        )
    print(f"soft against time-sliced: {statistics.geometric_mean(gains):.2f} times the requests")
    print(f"1 GPU in place of {len(replicas)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, help="a folder for the recordings, which are reused")
    with tempfile.TemporaryDirectory() as scratch:
        folder = (parser.parse_args().keep or Path(scratch)).absolute()
        for name in MODELS:
            if not (folder / f"{name}.jsonl").exists():
                measure(folder, name)
        for allowed in ALLOWED:
            print(f"\n== max-slowdown {allowed}", flush=True)
            replicas = fill_one_gpu(folder / "workloads.yaml", allowed)
            if replicas is None:
                print("The plan takes more than one GPU for one replica of each.")
                continue
            soft = on_soft_slices(folder / "workloads.yaml", replicas)
            show(replicas, allowed, *time_sliced(replicas), soft)
