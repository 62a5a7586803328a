import ctypes.util
import os
import subprocess
import sys
from contextlib import suppress
from types import SimpleNamespace

import psutil
import pytest

from gpuyard.backend import open_node
from gpuyard.host.cupti_library import find_cupti
from gpuyard.host.extras import install_command
from gpuyard.metrics.fields import COUNTERS
from gpuyard.metrics.sampler import Sampler
from gpuyard.metrics.sources import cupti, cupti_reader
from gpuyard.model.errors import GpuyardError
from gpuyard.sim.machine import open_store
from tests.exporter.serving import scrape, serving
from tests.nodes import node_file, sliced
from tests.servers import until

FOR_A_VERDICT = {"sm_active", "gr_active", "dram_active", "tensor_active"}


def readers():
    found = []
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):  # which a zombie's command line raises too
            found += [child] if "cupti_reader" in " ".join(child.cmdline()) else []
    return found


def test_the_structures_are_those_of_nvidias_headers(need, tmp_path):
    lines = []
    for function, fields in cupti_reader.PARAMETERS.items():
        group = next(
            g for g in ("ProfilerHost", "Profiler", "Device", "PmSampling") if g in function
        )
        rest = function.partition(group)[2].replace("CounterDataImage", "CounterDataImage_")
        rest = rest.replace("CounterDataGet", "CounterData_Get")
        name = f"CUpti_{group.replace('Host', '_Host')}_{rest}_Params"
        lines.append(f"SAME({name}_STRUCT_SIZE, {cupti_reader.structure_size(function)})")
        for field in fields:
            ours = getattr(cupti_reader.structure(function), field)
            lines.append(f"SAME(offsetof({name}, {field}), {ours.offset})")
            lines.append(f"SAME(sizeof((({name} *)0)->{field}), {ours.size})")
    constants = {
        "PROFILER_TYPE_PM_SAMPLING": cupti_reader._PM_SAMPLING,
        "PM_SAMPLING_TRIGGER_MODE_GPU_SYSCLK_INTERVAL": cupti_reader._SYSCLK_TRIGGER,
        "PM_SAMPLING_DECODE_STOP_REASON_COUNTER_DATA_FULL": cupti_reader._IMAGE_FULL,
    }
    lines += [f"SAME(CUPTI_{name}, {value})" for name, value in constants.items()]
    (tmp_path / "cuda.h").write_text("typedef void *CUcontext;\ntypedef int CUdevice;\n")
    headers = ("pmsampling", "profiler_host", "profiler_target", "target")
    source = "".join(f"#include <cupti_{header}.h>\n" for header in headers)
    source += "#define SAME(a, b) static_assert((a) == (b), #a);\n" + "\n".join(lines)
    include = find_cupti(13).parents[1] / "include"
    argv = [need("g++"), "-fsyntax-only", f"-I{include}", f"-I{tmp_path}", "-x", "c++", "-"]
    compiled = subprocess.run(argv, input=source, text=True, capture_output=True)
    assert compiled.returncode == 0, compiled.stderr


@pytest.mark.parametrize("chip", ["TU104", "GA100", "GA102", "AD102", "GH100", "GB100", "GB202"])
def test_the_real_library_fits_what_a_verdict_needs_in_one_pass(chip):
    library = cupti_reader.Cupti(str(find_cupti(13)))
    metrics = {name: counter.cupti for name, counter in COUNTERS.items()}
    needed = FOR_A_VERDICT - {"tensor_active"} if chip == "TU104" else FOR_A_VERDICT
    assert needed <= cupti_reader.one_pass(library, chip.encode(), metrics).keys()


def test_samples_count_by_their_length_and_the_misdated_first_not_at_all():
    samples = [(900, 0.0), (10, 100.0), (30, 20.0)]

    def hardware(function, *args):
        answer = {"configImageSize": 1, "counterDataSize": 1, "numCompletedSamples": len(samples)}
        if function.endswith("GetSampleInfo"):
            answer["endTimestamp"] = samples[args[3]][0]
        elif function.endswith("EvaluateToGpuValues"):
            args[-1][:] = [samples[args[3]][1], 1.0, float("nan")]
        return SimpleNamespace(**dict.fromkeys(cupti_reader.PARAMETERS[function], 0) | answer)

    counters = cupti_reader.PmSampling(hardware, 0, b"", {"both": ["a", "b"], "absent": ["c"]})
    assert counters.take() == {"both": 41}


def test_the_real_reader_reports_a_host_without_cuda():
    if ctypes.util.find_library("cuda"):
        pytest.skip("this host has CUDA")
    order = '{"library": "", "uuids": ["GPU-1"], "metrics": {}}'
    argv = [sys.executable, "-I", "-S", cupti_reader.__file__, order]
    assert "libcuda.so.1" in subprocess.check_output(argv, input="\n", text=True)


def test_the_library_suits_the_driver_and_root_loads_none_that_others_can_write(
    tmp_path, monkeypatch
):
    assert find_cupti(14).name == "libcupti.so.13"
    with pytest.raises(GpuyardError, match="needs a driver"):
        find_cupti(11)
    library = tmp_path / "libcupti.so.12"
    library.touch()
    library.chmod(0o666)
    monkeypatch.setenv("GPUYARD_CUPTI", str(library))
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    with pytest.raises(GpuyardError, match="another user can write"):
        find_cupti(12)


def test_the_order_is_gpm_then_a_running_dcgm_then_cupti(on, tmp_path):
    """Of the three, only CUPTI has no occupancy, and only DCGM lacks the integer pipe here."""
    gpuyard = on(
        node_file(tmp_path, "h100", "a100-40gb", "rtx-4090", "v100", dcgm=True, cupti=True)
    )

    def sources(*flags):
        output = gpuyard(*flags, "dmon", "-e", "1002,1003,1016", "-c", "1", "--csv").stdout
        known = [sum(map(bool, line.split(",")[2:])) for line in output.splitlines()[1:]]
        return [(None, "cupti", "dcgm", "gpm")[count] for count in known]

    assert sources() == ["gpm", "dcgm", "cupti", "dcgm"]
    assert sources("--source", "cupti") == ["cupti", "cupti", "cupti", None]
    assert sources("--source", "dcgm") == ["dcgm", "dcgm", None, "dcgm"]
    with open_store(gpuyard.sim).edit() as state:
        state.stopped_services = ["nvidia-dcgm"]
    assert sources() == ["gpm", "cupti", "cupti", None]
    assert readers() == []


def test_the_variable_names_the_source_too(on, monkeypatch):
    monkeypatch.setenv("GPUYARD_SOURCE", "gpm")
    assert on("a30").json("status")["gpus"][0]["unknown"]["sm_active"] == "this GPU has no GPM"
    monkeypatch.setenv("GPUYARD_SOURCE", "nsight")
    on("a30")("status", code=2)


@pytest.mark.parametrize(
    ("gpu", "more", "cure"),
    [
        ("a100-40gb", {"privileged": False}, "NVreg_RestrictProfilingToAdminUsers=0"),
        (sliced("a100-40gb", "3g@4"), {}, "install DCGM"),
        ("rtx-4090", {"cupti": False}, install_command("cupti")),
    ],
)
def test_a_refusal_is_unknown_with_its_cure_and_doctor_reports_it(on, tmp_path, gpu, more, cure):
    gpuyard = on(node_file(tmp_path, gpu, **{"cupti": True} | more))
    assert gpuyard.json("status")["gpus"][0]["sm_active"] is None
    causes = {f["code"]: f["cause"] for f in gpuyard.json("doctor", code=None)["findings"]}
    assert cure in causes["no-sm-activity"]


def test_a_monitor_takes_the_counters_only_when_told_and_lets_go_for_a_change(on, tmp_path):
    gpuyard = on(node_file(tmp_path, "a100-40gb", "a100-40gb", cupti=True))
    gpuyard("sim", "load", "1", "narrow")
    with serving(gpuyard) as (url, said):
        assert "--take-counters" in said
        assert (scrape(url, "DCGM_FI_PROF_SM_ACTIVE"), readers()) == ([], [])
        assert gpuyard.json("status")["gpus"][1]["verdict"] == "narrow"
    with serving(gpuyard, "--take-counters") as (url, _):
        assert [s.value for s in scrape(url, "DCGM_FI_PROF_SM_ACTIVE")] == [0, 0.195]
        assert "another program" in gpuyard.json("status")["gpus"][1]["unknown"]["sm_active"]
        gpuyard("mig", "enable", "-i", "0")
        until(lambda: [s.value for s in scrape(url, "gpuyard_mig_enabled")] == [1, 0])
        assert scrape(url, "DCGM_FI_PROF_SM_ACTIVE")[1].value == 0.195
    assert readers() == []


def test_a_crash_of_the_reader_costs_only_its_values_and_it_starts_again(monkeypatch):
    with open_node("h200") as node:
        node.source = "cupti"
        with Sampler(node) as sampler:
            assert sampler.settled_sample().observations[0].reading.sm_active == 0
            readers()[0].kill()
            sample = sampler.sample()
            reading = sample.observations[0].reading
            assert (reading.sm_active, reading.gpu_util) == (None, 0)
            assert sample.faults == ("CUPTI's reader ended with status -9",)
            monkeypatch.setattr(cupti, "_RETRY_S", 0)
            until(lambda: sampler.sample().observations[0].reading.sm_active == 0)
