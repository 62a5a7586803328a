"""The library, used as its page shows."""

import re
from pathlib import Path

import pytest

import gpuyard

ROOT = Path(__file__).parents[1]


def test_the_documented_loop_runs(tmp_path, monkeypatch, capsys):
    page = (ROOT / "docs/library.md").read_text()
    (code,), (printed,) = (
        re.findall(rf"(?s)```{kind}\n(.*?)```", page) for kind in ("python", "text")
    )
    monkeypatch.chdir(tmp_path)
    Path("workloads.yaml").write_text(re.search(r"(?s)```yaml\n(.*?)```", page)[1])
    exec(code, {})
    assert capsys.readouterr().out == printed


def test_a_recording_is_reported():
    (device,) = gpuyard.report(ROOT / "tests/stored/recording.jsonl", memory_bytes=20 << 30).devices
    assert (device.verdict, device.recommended) == ("narrow", "1g.35gb")


def test_bad_input_raises_and_changes_nothing():
    entry = {"devices": "all", "mig-enabled": True, "mig-devices": {"1g.6gb": 1}}
    with gpuyard.open_node("dgx-a100") as node:
        with pytest.raises(gpuyard.BadInput, match=r"1g\.5gb"):
            gpuyard.apply(node, {"version": "v1", "mig-configs": {"x": [entry]}})
        assert not any(gpu.mig_enabled for gpu in node.gpus())
        for traffic in ([[0, 1]], [[0, -1], [1, 0]]):
            with pytest.raises(gpuyard.BadInput, match="traffic must be"):
                gpuyard.map_ranks(node, traffic)
