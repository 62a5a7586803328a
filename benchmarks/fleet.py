"""`report --prometheus` on a week of 1,000 GPUs whose waste is known, in a real Prometheus.

The peer is fetching one of the four metrics over the week, as a script that adds up by itself
would have to.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
from made_up_fleet import backfill_fleet
from prometheus_server import prometheus

GPUS, HOURS, STEP_S = 1000, 168, 60

with tempfile.TemporaryDirectory() as scratch:
    truth = backfill_fleet(Path(scratch), GPUS, HOURS, STEP_S)
    with prometheus(Path(scratch)) as url:
        start = time.perf_counter()
        argv = [sys.executable, "-m", "gpuyard", "report", "--prometheus", url, "--since", "8d"]
        report = json.loads(
            subprocess.run([*argv, "--json"], capture_output=True, check=True).stdout
        )
        seconds, start = time.perf_counter() - start, time.perf_counter()
        for day in range(8):
            query = {"query": "DCGM_FI_PROF_SM_ACTIVE[1d]", "time": time.time() - day * 86400}
            httpx.get(f"{url}/api/v1/query", params=query, timeout=300).json()
        peer_s = time.perf_counter() - start

print(f"{seconds:.1f} s, {seconds / peer_s:.2f} of fetching one metric's raw samples")
for name, field in (("held", "gpu_hours"), ("used", "sm_hours")):
    found = report["total"][field]
    print(f"{name}: {found:,.0f} against {truth[name]:,.0f} ({found / truth[name] - 1:+.2%})")
print(f"GPUs freed: {report['gpus_freed']}")
