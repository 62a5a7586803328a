"""A made-up fleet whose waste is known, back-filled into Prometheus's storage."""

import subprocess
import time
from collections import Counter

# Time busy, SM activity, DRAM activity and MiB used.
KINDS = {
    "narrow": (0.98, 0.01, 0.01, 4000),
    "busy": (0.97, 0.90, 0.20, 50000),
    "held": (0.0, 0.0, 0.0, 30000),
    "free": (0.0, 0.0, 0.0, 0),
}
METRICS = ("PROF_GR_ENGINE_ACTIVE", "PROF_SM_ACTIVE", "PROF_DRAM_ACTIVE", "DEV_FB_USED")


def backfill(folder, lines):
    """Load OpenMetrics lines into `folder`/data."""
    with (folder / "history.om").open("w") as file:
        file.writelines(lines)
        file.write("# EOF\n")
    argv = ["promtool", "tsdb", "create-blocks-from", "openmetrics", "history.om", "data"]
    subprocess.run(
        [*argv, "--max-block-duration=200h"], cwd=folder, check=True, capture_output=True
    )


def backfill_steady(folder, series, hours):
    """Each of `series` with its one value, once a minute until now."""
    times = range(int(time.time()) - hours * 3600, int(time.time()), 60)
    backfill(folder, (f"{name} {value} {t}\n" for name, value in series.items() for t in times))


def backfill_fleet(folder, gpus, hours, step_s, metrics=METRICS):
    """GPUs of each kind in turn, as dcgm-exporter labels them. Gives the true hours.

    Busy GPUs get a new job each quarter of the time, and their load swings. Every second node is
    silent for a tenth of the time.
    """
    start = int(time.time() - hours * 3600)
    steps, truth = int(hours * 3600 // step_s), Counter()

    def lines(first, last):
        for column, metric in enumerate(METRICS):
            for gpu in range(gpus) if metric in metrics else ():
                kind, node = list(KINDS)[gpu % 4], gpu // 8
                device = f'Hostname="n{node}",gpu="{gpu % 8}",UUID="GPU-{gpu}"'
                device += ',modelName="NVIDIA H100 80GB HBM3"'
                for step in range(first, last):
                    if node % 2 and 0.4 <= step / steps < 0.5:
                        continue
                    job = f"{kind}-{gpu}-{4 * step // steps}" if kind == "busy" else f"{kind}-{gpu}"
                    holder = "" if kind == "free" else f',namespace="{kind}",pod="{job}"'
                    swing = 1 - (step + gpu) % 7 / 20 if kind == "busy" and column == 1 else 1
                    value = KINDS[kind][column] * swing
                    truth["held"] += step_s / 3600 * (column == 3 and kind != "free")
                    truth["used"] += step_s / 3600 * value * (column == 1)
                    truth["narrow"] += step_s / 3600 * (column == 3 and kind == "narrow")
                    yield f"DCGM_FI_{metric}{{{device}{holder}}} {value} {start + step * step_s}\n"

    day = 86400 // step_s
    for first in range(0, steps, day):
        backfill(folder, lines(first, min(steps, first + day)))
    return truth
