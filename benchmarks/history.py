"""`report DIR --html` on a month of 56 slices, and the size of a year.

The peer is reading the same files with the standard library's `json`, and nothing more.
"""

import gzip
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from made_up_history import device_info, write_history

DAYS = int(sys.argv[1]) if len(sys.argv) > 1 else 30
PEER = """import json, pathlib, sys
for path in pathlib.Path(sys.argv[1]).iterdir():
    for line in open(path): json.loads(line)"""
SLICES = [device_info(f"{gpu}:{place}", "1g.10gb") for gpu in range(8) for place in range(7)]


def timed(*argv):
    started = time.perf_counter()
    done = subprocess.run([sys.executable, *map(str, argv)], stdout=subprocess.PIPE, check=True)
    return time.perf_counter() - started, done.stdout


def pack(folder):
    for path in list(folder.iterdir()):
        path.with_name(f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes(), 6))
        path.unlink()
    return sum(path.stat().st_size for path in folder.iterdir())


for released in (True, False):
    with tempfile.TemporaryDirectory() as scratch:
        folder, start = Path(scratch, "history"), int(time.time()) - DAYS * 86400
        truth = write_history(folder, SLICES, start, 24 * DAYS, released)
        peer_s, _ = timed("-c", PEER, folder)
        if not released:
            year = pack(folder) * 366 / DAYS
            print(f"a year, compressed: {year / 2**30:.2f} GiB")
        page = Path(scratch, "page.html")
        seconds, text = timed("-m", "gpuyard", "report", folder, "--json", "--html", page)
        report = json.loads(text)
        print(
            f"{'first release' if released else 'with leases, compressed'}: {seconds:.1f} s "
            f"({seconds / peer_s:.2f} of json.loads alone), {len(report['jobs'])} jobs, "
            f"GPU-hours {report['total']['gpu_hours'] / truth['held'] - 1:+.3%} from the known",
            flush=True,
        )
