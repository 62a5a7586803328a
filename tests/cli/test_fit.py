import json
import random
from collections import Counter
from itertools import product

import pytest

from benchmarks.planner import counts_of, gpu_with, placed_layouts
from gpuyard.fitting.assign import fit
from gpuyard.fitting.workload import Workload
from gpuyard.model.catalog import MODELS
from gpuyard.model.demand import Demand
from gpuyard.model.errors import GpuyardError
from gpuyard.model.units import MIB
from tests.mig.nodes import gpu, layouts, pids

A100 = "a100-40gb"
PLAIN = {
    model: placed_layouts(tuple(p for p in MODELS[model].profiles if p.name.endswith("gb")))
    for model in ("a30", A100, "h100")
}


@pytest.fixture
def workloads(tmp_path):
    def write(*entries):
        named = [{"name": f"job{number}", **one} for number, one in enumerate(entries)]
        (tmp_path / "w.yaml").write_text(json.dumps({"version": "v1", "workloads": named}))
        return tmp_path / "w.yaml"

    return write


def brute_force(sizes, gpus):
    """The fewest GPUs, from every way to deal the jobs among them; None if there is none."""

    def capacities(model, busy):
        added = {counts_of(layout - busy) for layout in PLAIN[model] if busy <= layout}
        options = [[p.memory_bytes for p in Counter(dict(c)).elements()] for c in added]
        whole = [] if busy else [[MODELS[model].memory_mib * MIB]]
        return [sorted(option, reverse=True) for option in options + whole]

    def holds(options, jobs):
        return any(len(o) >= len(jobs) and all(map(int.__ge__, o, jobs)) for o in options)

    offered, sizes = [capacities(*one) for one in gpus], sorted(sizes, reverse=True)
    running = {number for number, (_, busy) in enumerate(gpus) if busy}
    return min(
        (
            len(running | set(deal))
            for deal in product(range(len(gpus)), repeat=len(sizes))
            if all(
                holds(offered[n], [s for s, to in zip(sizes, deal, strict=True) if to == n])
                for n in set(deal)
            )
        ),
        default=None,
    )


def random_case(seed):
    rng = random.Random(seed)
    models = [rng.choice(list(PLAIN)) for _ in range(3)]
    gpus = [
        (m, frozenset(sorted(rng.choice(PLAIN[m]), key=lambda s: s[1])[: rng.choice([0, 0, 1, 2])]))
        for m in models
    ]
    return [rng.choice([2, 4, 5, 9, 11, 19, 22, 35]) << 30 for _ in range(rng.randint(2, 6))], gpus


@pytest.mark.parametrize("seed", range(60))
def test_fit_equals_brute_force(seed):
    sizes, gpus = random_case(seed)
    jobs = [Workload(name=str(number), memory_bytes=size) for number, size in enumerate(sizes)]
    node = [gpu_with(model, busy, busy, index) for index, (model, busy) in enumerate(gpus)]
    if (fewest := brute_force(sizes, gpus)) is None:
        with pytest.raises(GpuyardError, match="short"):
            fit(jobs, node, headroom=0)
        return
    result = fit(jobs, node, headroom=0)
    assert (result.gpus_used, result.optimal) == (fewest, True)
    assert sorted(one.workload.name for one in result.assignments) == [job.name for job in jobs]
    assert all(one.slot.memory_bytes >= one.workload.memory_bytes for one in result.assignments)


@pytest.mark.parametrize("seed", range(12))
def test_every_config_applies_and_has_a_device_for_each_job(described, workloads, tmp_path, seed):
    sizes, gpus = random_case(seed)
    specs = [gpu(model, *(f"{p.name}@{start}*" for p, start in busy)) for model, busy in gpus]
    yard = described(*specs, gpu("h100", "7g@0"), gpu("rtx-pro-6000"), gpu("h100", busy=True))
    file, jobs = workloads(*({"memory": f"{size >> 30}G"} for size in sizes)), pids(yard)
    result = yard.json("fit", file)
    (tmp_path / "mig.yaml").write_text(yard("fit", file).stdout)
    yard("mig", "apply", "-f", tmp_path / "mig.yaml")
    listed = yard.json("mig", "list")["gpus"]
    idle = Counter(
        (g["index"], i["profile"]) for g in listed for i in g["instances"] if not i["busy"]
    )
    assert idle == Counter((a["gpu"], a["profile"]) for a in result["assignments"] if a["profile"])
    assert all(layouts(yard)[index] == "MIG off" for index in result["free_gpus"])
    assert pids(yard) == jobs


@pytest.mark.parametrize(
    ("memory", "flags", "profile"),
    [
        ("4.5GiB", [], "1g.5gb"),
        ("5 GB", [], "1g.10gb"),
        ("5 GB", ["--headroom", "0"], "1g.5gb"),
        ("5GiB", ["--headroom", "0"], "1g.10gb"),
        ("20G", [], None),
    ],
)
def test_a_slices_real_memory_counts_with_headroom(on, workloads, memory, flags, profile):
    result = on("dgx-a100").json("fit", workloads({"memory": memory}), *flags)
    assert [one["profile"] for one in result["assignments"]] == [profile]


def test_a_job_takes_a_larger_slice_where_that_packs_better(described, workloads):
    yard = described(gpu(A100), gpu("h100", "4g@0*"))
    result = yard.json("fit", workloads({"memory": "3G"}))
    assert [(one["gpu"], one["profile"]) for one in result["assignments"]] == [(1, "1g.10gb")]
    assert (result["gpus_used"], result["free_gpus"]) == (1, [0])


def test_keep_whole_and_what_is_short(on, workloads):
    yard, file = on("dgx-a100"), workloads({"memory": "3G", "replicas": 50})
    assert yard.json("fit", file)["gpus_used"] == 8
    said = yard("fit", file, "--keep-whole", 2, code=1).stderr
    assert "short of 2 × NVIDIA A100-SXM4-40GB" in said
    assert "without 8 of the replicas: 8 of job0" in said
    assert "--gpus 10" in said
    assert yard.json("fit", file, "--keep-whole", 2, "--gpus", 10)["free_gpus"] == [8, 9]
    yard("fit", file, "--keep-whole", 9, code=2)


def test_fewer_gpus_leave_the_others_out_of_the_config(on, workloads):
    result = on("dgx-a100").json("fit", workloads({"memory": "3G", "replicas": 7}), "--gpus", 1)
    assert [one["devices"] for one in result["config"]["mig-configs"]["fit"]] == [[0]]


def test_it_says_when_mig_is_the_wrong_tool(on, workloads):
    yard = on("dgx-a100")
    said = yard("fit", workloads({"gpus": 2}, {"memory": "30G"}, {"memory": "1G", "replicas": 21}))
    for text in (
        "needs 2 whole GPUs",
        "needs a whole GPU",
        "on 1 instead of 3 GPUs",
        "6 of 8 GPUs",
    ):
        assert text in said.stderr
    assert "`gpus: 3`" in yard("fit", workloads({"memory": "100G"}), code=1).stderr
    assert "Did you mean 1g.5gb" in yard("fit", workloads({"profile": "1g.6gb"}), code=2).stderr


def test_a_recording_from_another_model_keeps_its_share_of_compute():
    demand = Demand(
        gpu_name="NVIDIA H200", gpus=1, memory_bytes=1, profiles=("3g.71gb",), busy=1, sm_active=0.4
    )
    result = fit([Workload(name="chat", demand=demand)], [gpu_with(A100, frozenset())], 0.05)
    assert result.assignments[0].slot.profile.name == "3g.20gb"
    assert "not predicted" in result.notes[0]


def test_a_recording_sizes_its_job(on, workloads, tmp_path):
    yard = on("dgx-h100")
    for kind in ("narrow", "compute-bound"):
        job = yard.argv("sim", "job", kind, "--duration", "2")
        assert yard.spawn("profile", "-o", tmp_path / kind, "--", *job).returncode == 0
    file = workloads({"recording": "narrow", "max-slowdown": 1.5}, {"recording": "compute-bound"})
    given = {one["name"]: one["profile"] for one in yard.json("fit", file)["assignments"]}
    assert (bool(given["job0"]), given["job1"]) == (True, None)
    assert "job0: cannot read" in yard("fit", workloads({"recording": "absent"}), code=2).stderr


def test_small_jobs_that_do_not_fit_are_pointed_to_sharing(on, workloads):
    for replicas, hinted in ((12, True), (200, False)):
        said = on("dgx-1")("fit", workloads({"memory": "2G", "replicas": replicas}), code=1).stderr
        assert ("run --share" in said) == hinted
    said = on("dgx-1")("fit", workloads({"memory": "2G"})).stderr
    assert "no GPU that serves job0 can use MIG" in said


def test_the_advice_for_too_little_memory_counts_every_gpu_of_a_job(on, workloads):
    said = on("dgx-a100")("fit", workloads({"gpus": 2, "memory": "60G"}), code=1).stderr
    assert "`gpus: 4`" in said


def test_a_recording_under_an_unknown_home_is_bad_input(on, workloads):
    said = on("h200")("fit", workloads({"recording": "~no-such-user/a.jsonl"}), code=2).stderr
    assert "cannot read" in said


def test_on_a_mixed_node_no_number_of_gpus_is_promised(described, workloads):
    yard, file = described(gpu(A100), gpu("t4")), workloads({"memory": "30G", "replicas": 4})
    said = yard("fit", file, code=1).stderr
    assert "short of 3 × NVIDIA A100" in said
    assert "--gpus N," in said
    yard("fit", file, "--gpus", 5, code=1)
