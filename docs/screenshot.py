"""Draws docs/top.svg from a simulated node: ./dev python docs/screenshot.py"""

import asyncio
import os
import re
import tempfile
from pathlib import Path

from gpuyard.run.fairness.occupants import Occupancy

from gpuyard.backend import open_node
from gpuyard.cli.main import main
from gpuyard.metrics.monitor import Monitor
from gpuyard.metrics.sampler import FOR_VERDICT
from gpuyard.top.app import Top

NODE = """\
version: v1
name: lab
gpus:
  - {model: h100, count: 2}
  - model: h100
    instances: [{profile: 3g, start: 4}, {profile: 2g, start: 0}, {profile: 1g, start: 2}]
"""
LOADS = {"0": "compute-bound", "1": "transfer-bound", "2:1": "memory-bound"}


def sim(*args):
    main(["--sim", "node.yaml", "sim", *args], standalone_mode=False)


async def picture():
    with open_node("node.yaml") as node, Monitor(node, 0.2, FOR_VERDICT) as monitor:
        app = Top("lab (simulated)", monitor.state, Occupancy(node.host), 0.2)
        async with app.run_test(size=(80, 26)) as pilot:
            for kind, seconds in (("idle", 4), ("half-wide", 10), ("narrow", 18)):
                sim("unload", "2:0")
                sim("load", "2:0", kind, "--name", "python serve.py", "--mem", "6G")
                await pilot.pause(seconds)
                await pilot.press(*"kkkjjj")
            return app.export_screenshot(title="gpuyard top")


target = Path(__file__).resolve().with_name("top.svg")
with tempfile.TemporaryDirectory() as scratch:
    os.chdir(scratch)
    os.environ["GPUYARD_STATE_DIR"] = scratch
    Path("node.yaml").write_text(NODE)
    for device, load in LOADS.items():
        sim("load", device, load, "--mem", "17G")
    # Without its web fonts, the picture fetches nothing.
    target.write_text(re.sub(r"@font-face \{.*?\}", "", asyncio.run(picture()), flags=re.S))
