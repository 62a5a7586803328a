"""Does `serve` grow? Resident memory over many samples of 56 simulated instances, flat out.

python benchmarks/soak.py [SAMPLES]
"""

import os
import sys
import tempfile
from pathlib import Path

import psutil
import yaml
from msgspec.structs import replace

from gpuyard.backend import open_node
from gpuyard.cli.main import main
from gpuyard.exporter.counters_file import DEFAULT_COUNTERS
from gpuyard.exporter.exposition import Exposition
from gpuyard.exporter.settings import Settings
from gpuyard.metrics.monitor import MonitorState
from gpuyard.metrics.sampler import Sampler
from gpuyard.sim.calls import gpm
from gpuyard.usage.history_files import HistoryFiles
from gpuyard.usage.history_writer import History

SAMPLES = int(sys.argv[1]) if len(sys.argv) > 1 else 100_000

with tempfile.TemporaryDirectory() as scratch:
    os.environ["GPUYARD_STATE_DIR"] = scratch
    slices = [{"profile": "1g", "start": start} for start in range(7)]
    gpus = [{"model": "h100", "count": 8, "instances": slices}]
    description = Path(scratch, "node.yaml")
    description.write_text(yaml.safe_dump({"version": "v1", "name": "soak", "gpus": gpus}))
    for gpu in range(8):
        main(
            ["--sim", str(description), "sim", "load", f"{gpu}:0", "narrow"], standalone_mode=False
        )
    gpm._REFRESH_S = 1e-4  # so that every sample has a window
    wanted = DEFAULT_COUNTERS.names
    with open_node(description) as node, Sampler(node, 1, wanted) as sampler:
        exposition = Exposition(node, DEFAULT_COUNTERS, Settings("soak"))
        history = History(HistoryFiles(Path(scratch, "history"), node.host, 86400, print), node, 1)
        for number in range(1, SAMPLES + 1):
            sample = sampler.sample()
            history.add(replace(sample, time=1e9 + number))  # as if a second had passed
            if number % 30 == 0:
                exposition.text(MonitorState(sample, True))
            if number % (SAMPLES // 10) == 0:
                resident_mib = psutil.Process().memory_info().rss / 2**20
                print(f"{number:7} samples: {resident_mib:.1f} MiB", flush=True)
