"""Capturing and running on a real GPU. Nothing here changes it."""

import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import pytest

from gpuyard.model.topo_matrix import parse_matrix
from tests.place.conftest import PROGRAMS

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not Path("/dev/nvidiactl").exists(), reason="needs an NVIDIA GPU"),
]
TWO_RANKS = ("--runner-bin", "mpirun", "--runner-args=--oversubscribe", "--num-procs", 2)


@pytest.fixture
def real(on, monkeypatch):
    monkeypatch.setenv("OMPI_ALLOW_RUN_AS_ROOT", "1")
    monkeypatch.setenv("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1")

    def run(*args):
        done = on(None).spawn(*args)
        print(done.stdout, done.stderr)
        assert done.returncode == 0
        return done.stdout

    return run


def nccl_flags():
    """For the NCCL of PyTorch's wheel, if there is one; else the system's."""
    spec = importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.nccl")
    if not spec:
        return ["-lnccl"]
    folder = spec.submodule_search_locations[0]
    return [
        f"-I{folder}/include",
        f"-L{folder}/lib",
        "-l:libnccl.so.2",
        f"-Xlinker=-rpath={folder}/lib",
    ]


def test_topology_is_that_of_nvidia_smi(on, need):
    text = subprocess.check_output([need("nvidia-smi"), "topo", "-m"], text=True)
    theirs, ours = parse_matrix(text, "nvidia-smi"), on(None).json("topo")
    assert ours["links"] == [list(row) for row in theirs.gpu_links]
    assert [(g["cpus"], g["numa"]) for g in ours["gpus"]] == [
        (list(gpu.cpus), gpu.numa) for gpu in theirs.gpus
    ]


def test_gpu_buffers_and_nccl_are_captured(real, need, tmp_path):
    program = tmp_path / "on_gpu"
    compiler = [need("nvcc"), "-ccbin", need("mpicxx"), "-DOMPI_SKIP_MPICXX"]
    subprocess.run([*compiler, PROGRAMS / "on_gpu.cu", "-o", program, *nccl_flags()], check=True)
    captured = json.loads(real("tune", *TWO_RANKS, "--json", program))["captured"]
    assert captured["kinds"]["point_to_point"] == {"host_bytes": 100, "gpu_bytes": 2000}
    assert (captured["used"], captured["nccl_calls"], captured["warnings"]) == ("gpu", 2, [])
    script = f"{program} >&2 && grep Cpus_allowed: /proc/self/status"
    lines = real("run", *TWO_RANKS, "sh", "-c", script).splitlines()
    one, other = (int(line.split()[1].replace(",", ""), 16) for line in lines)
    assert one and other and not one & other


def test_run_starts_pytorch_on_a_leased_gpu(real, on):
    if not importlib.util.find_spec("torch"):
        pytest.skip("needs PyTorch")
    script = (
        "import subprocess, sys, torch; total = torch.ones(1000, device='cuda').sum().item(); "
        "second = subprocess.run(sys.argv[1:], capture_output=True, text=True); "
        "print(total, torch.cuda.get_device_properties(0).uuid, second.stderr)"
    )
    inner = on(None).argv("run", "--mem", "8G", "true")
    total, uuid, refusal = real("run", "--mem", "8G", sys.executable, "-c", script, *inner).split(
        " ", 2
    )
    assert float(total) == 1000
    assert f"GPU-{uuid}" in [gpu["uuid"] for gpu in on(None).json("topo")["gpus"]]
    assert "leased to" in refusal
