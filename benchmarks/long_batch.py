"""What 10,000 lines cost `batch`, on the simulator. The peer is `xargs -P` with the same lines."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

LINES, JOBS = 10_000, 4


def watched(argv):
    """Its seconds, and the most of: processes, runs, and the memory of all that are no runs."""
    began, most = time.monotonic(), (0, 0, 0)
    process = psutil.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.Error):
            every = [process, *process.children(recursive=True)]
            own = [one for one in every if one.name().startswith(("python", "gpuyard"))]
            held = sum(one.memory_full_info().pss for one in own)
            most = tuple(map(max, most, (len(own), len(every) - len(own), held)))
        time.sleep(0.5)
    assert process.returncode == 0
    return time.monotonic() - began, *most


with tempfile.TemporaryDirectory() as folder:
    os.environ["GPUYARD_STATE_DIR"] = folder
    file = Path(folder, "sweep.txt")
    file.write_text("".join(f"/bin/echo --seed {seed}\n" for seed in range(LINES)))
    for node, gpus in (("h100", 1), ("dgx-h100", 8)):
        xargs = ["xargs", "-a", file, "-d", "\n", "-n", "1", "-P", str(JOBS * gpus), "bash", "-c"]
        peer_s, *_ = watched(xargs)
        batch = [sys.executable, "-m", "gpuyard", "--sim", node, "batch", file, "--jobs", str(JOBS)]
        seconds, own, runs, held = watched([*batch, "-o", Path(folder, node)])
        print(
            f"{node}: {seconds:.1f} s, {seconds / peer_s:.1f} times xargs; at most {runs} runs "
            f"and {own} processes of gpuyard's, with {held / 2**20:.0f} MiB between them"
        )
