"""`gpuyard fit` on 1,000 workloads, against first-fit-decreasing and one job per GPU.

The node has 16 GPUs of two models, half with a busy slice, and `--gpus` adds idle ones. The time
is the whole command's, in a new process. First-fit-decreasing gives each job, largest first, the
smallest slice that serves on the first GPU where any placement has room.
"""

import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from planner import counts_of, placed_layouts

from gpuyard.model.catalog import MODELS
from gpuyard.model.units import MIB

WORKLOADS, GPUS, HEADROOM = 1000, 1000, 1.05
BUSY = [None, ("1g", 0), None, ("2g", 0), None, ("1g", 3), None, ("1g", 6)]


def node_gpus(models: tuple[str, str]) -> list[tuple[str, tuple[str, int] | None]]:
    return [(model, busy) for model in models for busy in BUSY]


def sizes_mib(seed: int) -> list[int]:
    rng = random.Random(seed)
    return [min(76_000, 500 + round(rng.lognormvariate(8.8, 1.0))) for _ in range(WORKLOADS)]


def first_fit_decreasing(sizes: list[int], gpus: list[tuple[str, tuple[str, int] | None]]) -> int:
    plain = {m: [p for p in MODELS[m].profiles if p.name.endswith("gb")] for m, _ in gpus}
    legal, held = {}, []
    for model, busy in gpus:
        spot = busy and (next(p for p in plain[model] if p.name.startswith(busy[0])), busy[1])
        if (model, busy) not in legal:
            layouts = placed_layouts(tuple(plain[model]))
            legal[model, busy] = {counts_of(one) for one in layouts if not busy or spot in one}
        held.append(Counter([spot[0]] if busy else []))
    # New GPUs are opened largest first, which is what serves this heuristic best.
    order = sorted(range(len(gpus)), key=lambda i: (not gpus[i][1], -MODELS[gpus[i][0]].memory_mib))
    for size in sorted(sizes, reverse=True):
        for index in order:
            serving = (p for p in plain[gpus[index][0]] if p.memory_bytes >= size * MIB * HEADROOM)
            grown = (held[index] + Counter([profile]) for profile in serving)
            if fitting := next(
                (c for c in grown if frozenset(c.items()) in legal[gpus[index]]), None
            ):
                held[index] = fitting
                break
    return sum(map(bool, held))


def run(folder: Path, models: tuple[str, str], seed: int) -> None:
    gpus, sizes = node_gpus(models), sizes_mib(seed)
    specs = [
        {"model": model, "instances": [{"profile": b[0], "start": b[1], "busy": True}] if b else []}
        for model, b in gpus
    ]
    (folder / "node.json").write_text(json.dumps({"version": "v1", "name": "mixed", "gpus": specs}))
    lines = (f"  - {{name: job-{number}, memory: {mib}M}}\n" for number, mib in enumerate(sizes))
    (folder / "workloads.yaml").write_text("version: v1\nworkloads:\n" + "".join(lines))
    argv = [sys.executable, "-m", "gpuyard", "--sim", "node.json", "fit", "workloads.yaml"]
    env = os.environ | {"GPUYARD_STATE_DIR": str(folder)}
    times = []
    for _ in range(3):
        started = time.perf_counter()
        out = subprocess.check_output([*argv, f"--gpus={GPUS}", "--json"], cwd=folder, env=env)
        times.append(time.perf_counter() - started)
    result = json.loads(out)
    spares = [(gpus[number % len(gpus)][0], None) for number in range(GPUS - len(gpus))]
    greedy = first_fit_decreasing(sizes, gpus + spares)
    alone = WORKLOADS + sum(bool(busy) for _, busy in gpus)
    print(
        f"{' + '.join(models)}, seed {seed}: {result['gpus_used']} GPUs, "
        f"{'proven' if result['optimal'] else 'NOT PROVEN'} in {statistics.median(times):.2f} s "
        f"(target 2); first-fit-decreasing {greedy} (ratio {result['gpus_used'] / greedy:.2f}); "
        f"one job per GPU {alone} ({result['gpus_used'] / alone:.2f})"
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for models in (("a100-40gb", "h100"), ("h100", "rtx-pro-6000")):
            for seed in range(3):
                run(Path(folder), models, seed)


if __name__ == "__main__":
    main()
