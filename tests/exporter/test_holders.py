import socket
import subprocess
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuyard.backend import open_node
from gpuyard.exporter import kubelet as client
from gpuyard.host.extras import install_command
from gpuyard.model.errors import GpuyardError
from tests.exporter.kubelet import kubelet, pod
from tests.exporter.serving import scrape, serving
from tests.nodes import node_file, sliced
from tests.servers import until


@pytest.fixture
def path():
    with tempfile.TemporaryDirectory() as folder:  # short, as a socket's path must be
        yield Path(folder, "kubelet.sock")


def series(url, *labels, name="DCGM_FI_PROF_SM_ACTIVE"):
    return [tuple(map(sample.labels.get, labels)) for sample in scrape(url, name)]


def test_pods_on_whole_gpus_slices_and_replicas_though_idle(on, tmp_path, path):
    gpuyard = on(node_file(tmp_path, {"model": "h100", "count": 4}, sliced("h100", "3g@4", "1g@0")))
    gpus = gpuyard.json("status")["gpus"]
    large, small = gpus[4]["instances"]
    pods = [
        pod("pair", gpus[0]["uuid"], "nvidia1"),
        pod("turn-a", f"{gpus[2]['uuid']}::0", resource="nvidia.com/gpu.shared"),
        pod("turn-b", "nvidia2/vgpu1"),
        pod("nic", "3", resource="rdma/hca"),
        pod("slice", f"{large['uuid']}::4", resource="nvidia.com/mig-3g.40gb"),
        pod("gke-slice", f"nvidia4/gi{small['gi']}"),
    ]
    flags = ("-k", "--pod-resources-kubelet-socket", path)
    with kubelet(path, pods):
        with serving(gpuyard, *flags, "--kubernetes-virtual-gpus") as (url, _):
            assert series(url, "gpu", "pod", "vgpu") == [
                ("0", "pair", None),
                ("1", "pair", None),
                ("2", "turn-a", "0"),
                ("2", "turn-b", "1"),
                ("3", None, None),
                ("4", "slice", "4"),
                ("4", "gke-slice", None),
            ]
            assert series(url, "namespace", "container")[0] == ("lab", "main")
            del pods[0]
            until(lambda: series(url, "pod")[0] == (None,))
        with serving(gpuyard, *flags, "--nvidia-resource-names", "a/b,rdma/hca") as (url, _):
            assert series(url, "pod", "vgpu")[2:4] == [("turn-b", None), ("nic", None)]


def test_without_the_kubelet_the_metrics_go_on_and_say_so(on, path):
    with serving(on("h200"), "-k", "--pod-resources-kubelet-socket", path) as (url, said):
        assert "(No such file or directory" in said and "no pod labels" in said
        assert (series(url, "pod"), scrape(url, "gpuyard_kubelet_up")[0].value) == ([(None,)], 0)
        with kubelet(path, [pod("late", "0")]):
            until(lambda: series(url, "pod") == [("late",)])
        until(lambda: series(url, "pod") == [(None,)])


@pytest.mark.parametrize("missing", ["grpc", "google"])
def test_only_pod_labels_need_the_extra(on, tmp_path, path, monkeypatch, missing):
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules[{missing!r}] = None")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    gpuyard, history = on("h200"), tmp_path / "history"
    argv = gpuyard.argv("serve", "-k", "--pod-resources-kubelet-socket", path, "--record", history)
    refused = subprocess.run(argv, capture_output=True, text=True, timeout=60)
    assert (refused.returncode, history.exists()) == (2, False)
    assert refused.stderr.endswith(f"{install_command('kubelet')}\n")
    with serving(gpuyard) as (url, _):
        assert series(url, "pod") == [(None,)]


def test_a_path_is_not_taken_for_a_url(path):
    odd = path.with_name("a b%41?#")
    with kubelet(path, [pod("one", "0")]):
        odd.symlink_to(path)
        assert [held.pod for held in client.list_allocations(odd)] == ["one"]


def test_a_list_longer_than_http2s_window_comes_whole(path):
    with kubelet(path, [pod(f"pod-{n}-{'x' * 200}", "a", "b") for n in range(1500)]):
        assert len(client.list_allocations(path)) == 3000


def test_a_kubelet_that_refuses_or_is_silent_is_an_error_not_an_empty_list(path, monkeypatch):
    with kubelet(path, [None]), pytest.raises(GpuyardError, match="rate limit"):
        client.list_allocations(path)
    monkeypatch.setattr(client, "_TIMEOUT_S", 0.2)
    with socket.socket(socket.AF_UNIX) as silent, pytest.raises(GpuyardError, match="timed out"):
        silent.bind(str(path.with_name("silent")))
        silent.listen()
        client.list_allocations(path.with_name("silent"))


@given(st.binary(max_size=60))
def test_any_answer_is_a_list_or_an_error(answer):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(client, "_call", lambda _: answer)
        try:
            assert isinstance(client.list_allocations(Path("k")), list)
        except GpuyardError as error:
            assert "no list of pods" in str(error)


def test_each_slurm_job_has_a_series_from_its_cgroup_or_a_prologs_file(on, tmp_path):
    gpuyard = on(node_file(tmp_path, "h100", "h100", sliced("h100", "3g@4")))
    for _ in range(3):
        gpuyard("sim", "load", "0", "starved")
    gpus = gpuyard.json("status")["gpus"]
    with open_node(gpuyard.sim) as node:
        for process, job in zip(gpus[0]["processes"], (71, 72, 72), strict=True):
            cgroup = f"0::/system.slice/slurmstepd.scope/job_{job}/step_0\n"
            node.host.path(f"/proc/{process['pid']}/cgroup").write_text(cgroup)
    (tmp_path / f"2.{gpus[2]['instances'][0]['gi']}").write_bytes(b"80\r\n81\r\n80\r\n")
    (tmp_path / "1").symlink_to(tmp_path / "node.yaml")
    with serving(gpuyard, "--hpc-job-mapping-dir", tmp_path) as (url, _):
        jobs = series(url, "gpu", "hpc_job")
        counts = [sample.value for sample in scrape(url, "gpuyard_device_processes")]
    assert jobs == [("0", "71"), ("0", "72"), ("1", None), ("2", "80"), ("2", "81")]
    assert counts == [1, 2, 0, 0, 0]
