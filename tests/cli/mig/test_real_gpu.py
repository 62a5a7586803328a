"""Read-only checks against a real GPU. Nothing here asks the real node for a change."""

import re
import shutil
import subprocess

import pytest
import yaml

pytestmark = pytest.mark.gpu

_PROFILE = re.compile(r"\|\s+(\d+)\s+MIG (\S+)\s+(\d+)\s+(\d+)/(\d+)\s+([\d.]+)\s+\w+\s+(\d+)")
_PLACEMENT = re.compile(r"GPU\s+(\d+) Profile ID\s+(\d+) Placements?\s*: \{([\d,]+)\}:(\d+)")


def listing(flag):
    if not shutil.which("nvidia-smi"):
        pytest.skip("no NVIDIA GPU")
    done = subprocess.run(["nvidia-smi", "mig", flag], capture_output=True, text=True, timeout=60)
    if done.returncode:
        pytest.skip(f"nvidia-smi lists no MIG profiles here: {done.stdout.strip()}")
    return done.stdout


def test_profiles_equal_nvidia_smis(on):
    profiles, placements = listing("-lgip"), listing("-lgipp")
    gpus = on(None).json("mig", "profiles")["gpus"]
    assert not any(gpu["provisional"] for gpu in gpus)
    ours = [(gpu["index"], profile) for gpu in gpus for profile in gpu["profiles"]]
    assert ours
    assert set(_PROFILE.findall(profiles)) == {
        (
            *map(str, (index, p["name"], p["id"], p["free"], p["total"])),
            f"{p['memory_bytes'] / 2**30:.2f}",
            str(p["sm_count"]),
        )
        for index, p in ours
    }
    assert set(_PLACEMENT.findall(placements)) == {
        (str(index), str(p["id"]), ",".join(map(str, p["starts"])), str(p["size"]))
        for index, p in ours
    }


def test_a_snapshot_gives_the_same_plans(on, tmp_path):
    listing("-lgip")
    real, replay, file = on(None), on(tmp_path / "node.yaml"), tmp_path / "configs.yaml"
    real("snapshot", "-o", tmp_path / "node.yaml")
    real("mig", "generate-config", "-f", file)
    labels = yaml.safe_load(file.read_text())["mig-configs"]
    assert "all-balanced" in labels
    for label in labels:
        ran = [
            yard.spawn("mig", "plan", "-f", file, "-c", label, "--json") for yard in (real, replay)
        ]
        first, second = (yaml.safe_load(done.stdout) for done in ran)
        assert (first["simulated"], second["simulated"]) == (False, True)
        assert (first["steps"], first["gpus"]) == (second["steps"], second["gpus"])
        assert ran[0].returncode == ran[1].returncode
