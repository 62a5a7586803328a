import socket

import pytest

from benchmarks.made_up_fleet import METRICS, backfill_fleet, backfill_steady
from benchmarks.prometheus_server import prometheus
from gpuyard.usage.fleet import _device
from tests.servers import free_ports


@pytest.fixture(scope="module")
def fleet(need, tmp_path_factory):
    need("prometheus")
    folder = tmp_path_factory.mktemp("fleet")
    truth = backfill_fleet(folder, gpus=16, hours=48, step_s=60)
    with prometheus(folder) as url:
        yield url, truth


def test_totals_are_within_one_percent_and_gaps_are_not_idle(on, fleet):
    url, truth = fleet
    report = on(None).json("report", "--prometheus", url, "--since", "3d")
    assert report["total"]["gpu_hours"] == pytest.approx(truth["held"], rel=0.01)
    assert report["total"]["sm_hours"] == pytest.approx(truth["used"], rel=0.01)
    whole, silent = report["groups"]
    assert silent["gpu_hours"] == pytest.approx(0.9 * whole["gpu_hours"], rel=0.01)
    assert silent["sm_active"] == pytest.approx(whole["sm_active"], rel=0.01)


def test_wasteful_jobs_and_what_right_sizing_frees(on, fleet, tmp_path):
    url, truth = fleet
    files = ("--workloads", tmp_path / "jobs.yaml", "--html", tmp_path / "fleet.html")
    report = on(None).json(
        "report", "--prometheus", url, "--since", "2d", "--by", "namespace", *files
    )
    assert {group["name"] for group in report["groups"]} == {"narrow", "busy", "held"}
    worst = {(job["verdict"], job["recommended"]) for job in report["wasteful"][:8]}
    assert worst == {("narrow", "1g.10gb"), ("idle", "3g.40gb")}
    # Seven narrow jobs share a GPU, and two of those that only hold 30 GB.
    assert report["gpus_freed"] == pytest.approx(truth["narrow"] / 48 * (6 / 7 + 1 / 2), rel=0.02)
    assert on("dgx-h100").json("fit", tmp_path / "jobs.yaml")["gpus_used"] == 3
    assert "narrow/narrow-0" in (tmp_path / "fleet.html").read_text()
    assert "Right-sizing would free 5." in on(None)("report", "--prometheus", url).stdout


def test_slices_count_by_share_and_missing_values_by_nothing(on, need, tmp_path):
    need("prometheus")
    device = 'UUID="GPU-1",gpu="0",modelName="NVIDIA A100-SXM4-40GB",pod="dcgm-exporter-x"'
    series = {
        f'DCGM_FI_DEV_FB_USED{{{device},GPU_I_PROFILE="3g.20gb",GPU_I_ID="1",job="{job}"}}': 900
        for job in "ab"
    } | {
        f'DCGM_FI_PROF_SM_ACTIVE{{{device},GPU_I_PROFILE="3g.20gb",GPU_I_ID="1"}}': 0.5,
        f'DCGM_FI_DEV_FB_USED{{{device},GPU_I_PROFILE="2g.10gb",GPU_I_ID="5"}}': 900,
        f'DCGM_FI_PROF_SM_ACTIVE{{{device},GPU_I_PROFILE="2g.10gb",GPU_I_ID="5"}}': 9.2e18,
        f'DCGM_FI_DEV_FB_USED{{{device},GPU_I_PROFILE="1g.5gb",GPU_I_ID="9"}}': 6,
    }
    backfill_steady(tmp_path, series, hours=8)
    with prometheus(tmp_path) as url:
        total = on(None).json("report", "--prometheus", url, "--since", "7h")["total"]
    hours = [total[name] for name in ("gpu_hours", "unmeasured_gpu_hours", "sm_hours")]
    assert hours == pytest.approx([5, 2, 1.5], rel=0.01)


def test_without_sm_activity_it_says_how_to_turn_it_on(on, need, tmp_path):
    need("prometheus")
    backfill_fleet(tmp_path, gpus=4, hours=1, step_s=60, metrics=METRICS[3:])
    with prometheus(tmp_path) as url:
        report = on(None).json("report", "--prometheus", url, "--since", "1h")
        assert "base URL" in on(None)("report", "--prometheus", f"{url}/no", code=1).stderr
    assert report["total"]["sm_hours"] is None
    assert "DCGM_FI_PROF_SM_ACTIVE, gauge" in report["notes"][0]
    with prometheus(tmp_path, "{}", "--query.max-samples=5") as url:
        assert "too many samples" in on(None)("report", "--prometheus", url, code=1).stderr


def test_a_server_that_is_down_or_slow(on):
    down = on(None)(
        "report", "--prometheus", f"http://me:secret@127.0.0.1:{free_ports(1)[0]}", code=1
    )
    assert "cannot reach Prometheus" in down.stderr
    assert "secret" not in down.stderr
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"127.0.0.1:{silent.getsockname()[1]}"
        slow = on(None)("report", "--prometheus", url, "--timeout", "0.3", code=1)
    assert "no answer in 0.3 s" in slow.stderr


@pytest.mark.parametrize(
    ("name", "slices"), [("NVIDIA A100 80GB PCIe", "1g.10gb"), ("NVIDIA H200 NVL", "1g.18gb")]
)
def test_every_product_of_a_model_has_its_profiles(name, slices):
    labels = {"modelName": name, "GPU_I_PROFILE": "", "gpu": "0", "GPU_I_ID": ""}
    assert _device(labels).profiles[0].name == slices


def test_capacity_days_and_dates(on, fleet):
    url, truth = fleet
    report = on(None).json("report", "--prometheus", url, "--since", "3d")
    total, whole_day = report["total"], report["days"][1]
    assert total["capacity_gpu_hours"] == pytest.approx(truth["held"] * 4 / 3, rel=0.01)
    assert (total["waiting_hours"], total["energy_kwh"]) == (None, None)
    assert sum(day["gpu_hours"] for day in report["days"]) == pytest.approx(total["gpu_hours"])
    dates = ("--since", whole_day["name"], "--until", whole_day["name"])
    (alone,) = on(None).json("report", "--prometheus", url, *dates)["days"]
    assert alone["gpu_hours"] == pytest.approx(whole_day["gpu_hours"], rel=0.01)
    (job,) = on(None).json("report", "--prometheus", url, "--job", "busy-1-1")["jobs"]
    assert (job["ended"] - job["started"]) / 3600 == pytest.approx(12, rel=0.02)


def test_leases_waits_energy_and_pods_that_share(on, need, tmp_path):
    need("prometheus")
    node = 'Hostname="n",modelName="NVIDIA H100 80GB HBM3"'
    leased, crowded = f'{node},UUID="GPU-0",gpu="0"', f'{node},UUID="GPU-1",gpu="1"'
    series = {
        f'gpuyard_lease_gpus{{{leased},user="a",lease="aa",workload="chat",replica="0"}}': 0.25,
        f'gpuyard_lease_gpus{{{leased},user="b",lease="bb"}}': 0.5,
        'gpuyard_queue_length{Hostname="n"}': 2,
        'gpuyard_waiting_jobs{Hostname="n",user="c"}': 2,
    }
    values = {"DEV_FB_USED": 900, "PROF_SM_ACTIVE": 0.5, "DEV_POWER_USAGE": 250}
    for labels in (f'{leased},user="a,b",lease="aa,bb"', *(f'{crowded},pod="{p}"' for p in "xy")):
        series |= {f"DCGM_FI_{name}{{{labels}}}": value for name, value in values.items()}
    backfill_steady(tmp_path, series, hours=5)
    with prometheus(tmp_path) as url:
        report = on(None).json("report", "--prometheus", url, "--since", "4h", "--by", "user")
    names = ("gpu_hours", "sm_hours", "capacity_gpu_hours", "waiting_hours", "energy_kwh")
    assert [report["total"][name] for name in names] == pytest.approx([7, 4, 8, 8, 2], rel=0.01)
    held = {job["name"]: job["undivided_gpu_hours"] for job in report["jobs"]}
    assert held == pytest.approx({"chat/0@aa": 1, "job@bb": 2, "x": 2, "y": 2}, rel=0.01)
    assert {group["sm_hours"] for group in report["groups"]} == {None}


def test_data_of_which_prometheus_warns_is_reported_as_partial(on, need, tmp_path):
    need("prometheus")
    backfill_fleet(tmp_path, gpus=4, hours=1, step_s=60)
    with prometheus(tmp_path) as url:
        assert not on(None).json("report", "--prometheus", url, "--since", "1h")["partial"]
    store = f"{{url: 'http://127.0.0.1:{free_ports(1)[0]}/read', read_recent: true}}"
    with prometheus(tmp_path, f"remote_read: [{store}]") as url:
        flags = ("report", "--prometheus", url, "--since", "1h")
        report = on(None).json(*flags)
        shown = on(None)(*flags, "--html", tmp_path / "a.html", "--csv", tmp_path / "a.csv").stdout
    assert (report["partial"], "connection refused" in report["notes"][0]) == (True, True)
    assert "PARTIAL data" in shown
    assert "PARTIAL data" in (tmp_path / "a.html").read_text()
    assert (tmp_path / "a.csv").read_text().endswith('"true"\n')


def test_a_small_lease_is_billed_its_work_and_a_desktop_holds_nothing(on, need, tmp_path):
    need("prometheus")
    node = 'Hostname="n",modelName="NVIDIA H100 80GB HBM3"'
    leased, desktop = f'{node},UUID="GPU-0",user="a",lease="aa"', f'{node},UUID="GPU-1"'
    series = {
        f"gpuyard_lease_gpus{{{leased}}}": 0.01,
        f"DCGM_FI_DEV_FB_USED{{{leased}}}": 900,
        f"gpuyard_lease_memory_bytes{{{leased}}}": 1 << 30,
        f"DCGM_FI_PROF_GR_ENGINE_ACTIVE{{{leased}}}": 0.9,
        f"DCGM_FI_PROF_SM_ACTIVE{{{leased}}}": 0.18,
        f"DCGM_FI_DEV_FB_USED{{{desktop}}}": 400,
        f"gpuyard_device_processes{{{desktop}}}": 0,
    }
    backfill_steady(tmp_path, series, hours=2)
    with prometheus(tmp_path) as url:
        total = on(None).json("report", "--prometheus", url, "--since", "1h")["total"]
    assert (total["gpu_hours"], total["sm_active"]) == pytest.approx((0.9, 0.2), rel=0.01)


def test_parked_time_is_given_back_and_not_billed(on, need, tmp_path):
    need("prometheus")
    gpu = 'Hostname="n",modelName="NVIDIA H100 80GB HBM3",UUID="GPU-0"'
    series = {
        f'gpuyard_lease_gpus{{{gpu},user="a",lease="aa"}}': 0,
        f'gpuyard_lease_parked_gpus{{{gpu},user="a",lease="aa"}}': 0.25,
        f'gpuyard_lease_parked_gpus{{{gpu},user="a",lease="aa",job="again"}}': 0.25,
        f'DCGM_FI_DEV_FB_USED{{{gpu},lease="parked"}}': 2000,
        f'gpuyard_device_processes{{{gpu},lease="parked"}}': 1,
    }
    backfill_steady(tmp_path, series, hours=2)
    with prometheus(tmp_path) as url:
        flags = ("--prometheus", url, "--since", "1h", "--by", "user")
        (group,) = on(None).json("report", *flags)["groups"]
    assert (group["name"], group["gpu_hours"]) == ("a", 0)
    assert group["parked_gpu_hours"] == pytest.approx(0.25, rel=0.01)


def test_a_background_job_is_not_billed_and_its_work_is_won_back(on, need, tmp_path):
    need("prometheus")
    gpu = 'Hostname="n",modelName="NVIDIA H100 80GB HBM3",UUID="GPU-0"'
    labels = f'{{{gpu},user="a",lease="ab"}}'
    figures = {"DCGM_FI_DEV_FB_USED": 9000, "DCGM_FI_PROF_SM_ACTIVE": 0.5}
    figures |= {"gpuyard_lease_gpus": 0, "gpuyard_lease_background": 1}
    backfill_steady(tmp_path, {name + labels: value for name, value in figures.items()}, hours=2)
    with prometheus(tmp_path) as url:
        total = on(None).json("report", "--prometheus", url, "--since", "1h")["total"]
    assert total["gpu_hours"] == 0
    assert total["won_back_sm_hours"] == pytest.approx(0.5, rel=0.01)
