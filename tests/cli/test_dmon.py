import json
import signal
import subprocess

import pytest

from tests.nodes import node_file, sliced


@pytest.fixture
def gpuyard(on, tmp_path):
    gpuyard = on(node_file(tmp_path, sliced("h100", "3g@4", "2g@2"), "h100"))
    gpuyard("sim", "load", "0/4/0", "narrow")
    return gpuyard


def test_dcgmis_columns_for_a_compute_instance(gpuyard):
    fields = "100,113,150,155,203,1001,1002,1003,1004,1006,1007,1008"
    result = gpuyard("dmon", "-i", "0/4/0", "-e", fields, "-c", "1")
    header, units, row = (" ".join(line.split()) for line in result.stdout.splitlines())
    assert (
        header == "#Entity SMCLK SMMAX TMPTR POWER GPUTL GRACT SMACT SMOCC TENSO FP64A FP32A FP16A"
    )
    assert units == "ID C W"
    assert row == "GPU-CI 0/4/0 1980 1980 41 140.000 N/A 0.987 0.195 0.024 0.003 0.000 0.081 0.000"
    assert "GPUTL N/A: the driver has no GPU-Util under MIG" in result.stderr


@pytest.mark.parametrize(
    ("entities", "paths"),
    [
        ("0,1", "0 1"),
        ("i:1", "0/4"),
        ("0:0", "0/2/0"),
        ("0/*", "0/2 0/4"),
        ("g:1,*/*/*", "0/2/0 0/4/0 1"),
    ],
)
def test_ways_to_name_entities(gpuyard, entities, paths):
    lines = gpuyard("dmon", "-i", entities, "-c", "1", "--json").stdout.splitlines()
    assert [json.loads(line)["device"] for line in lines] == paths.split()


def test_fields_by_name_as_csv(gpuyard):
    names = "smact,DCGM_FI_DEV_FB_USED,gpu_util"
    header, *rows = gpuyard(
        "dmon", "-i", "0/4", "-e", names, "-c", "2", "-d", "200", "--csv"
    ).stdout.splitlines()
    assert header == "time,device,sm_active,fb_used,gpu_utilization"
    assert [row.split(",")[1:] for row in rows] == [["0/4", "0.195", "2048", ""]] * 2


def test_listing_needs_no_gpu_and_bad_names_point_to_it(on, gpuyard):
    assert "sm_active SMACT 1002" in " ".join(on(None)("dmon", "-l").stdout.split())
    assert "dmon -l" in gpuyard("dmon", "-e", "9999", code=2).stderr
    assert "no device '5'" in gpuyard("dmon", "-i", "5", code=2).stderr


def test_it_lets_go_for_a_mode_change_and_follows_the_layout(on, tmp_path):
    gpuyard = on(node_file(tmp_path, "a100-40gb", dcgm=True))
    argv = gpuyard.argv("dmon", "-d", "200", "-c", "300", "-e", "1002")
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as dmon:
        assert any(line.startswith("GPU 0") for line in dmon.stdout)
        gpuyard("mig", "enable", "-i", "0")
        gpuyard("mig", "-i", "0", "-cgi", "9", "-C")
        assert any(line.startswith("GPU-I 0/") and "0.000" in line for line in dmon.stdout)
        dmon.send_signal(signal.SIGINT)
        assert dmon.wait(20) == 0


def test_a_monitor_still_waiting_for_dcgm_lets_go_too(on, tmp_path):
    gpuyard = on(node_file(tmp_path, "a100-40gb", dcgm=True))
    argv = gpuyard.argv("dmon", "-d", "60000")
    with subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as dmon:
        try:
            assert b"simulated" in dmon.stderr.readline()
            gpuyard("mig", "enable", "-i", "0")
        finally:
            dmon.terminate()
    assert gpuyard.json("mig", "list")["gpus"][0]["mig"]["current"]
