"""Small simulated nodes and recordings for the tests of measuring."""

import json

import yaml

from gpuyard.fitting.workloads import workloads_in
from gpuyard.formats.document import Document
from gpuyard.model.catalog import MODELS
from gpuyard.model.units import GIB, MIB
from gpuyard.profile.recording.records import DeviceInfo, End, Header, Point, append
from gpuyard.sim.loads import LOADS


def sliced(model, *slices, count=1):
    """A GPU entry with instances written as `3g@4`."""
    instances = [{"profile": s.split("@")[0], "start": int(s.split("@")[1])} for s in slices]
    return {"model": model, "count": count, "instances": instances}


FIFTY_SIX = sliced("h100", *(f"1g@{start}" for start in range(7)), count=8)


def node_file(folder, *gpus, **more):
    entries = [{"model": gpu} if isinstance(gpu, str) else gpu for gpu in gpus]
    path = folder / "node.yaml"
    path.write_text(yaml.safe_dump({"version": "v1", "name": "lab", "gpus": entries, **more}))
    return path


def counters(kind):
    """A measured load, in a reading's names."""
    load = LOADS[kind]
    return {
        "gpu_util": load.gpu_util / 100,
        "gr_active": load.graphics / 100,
        "sm_active": load.sm / 100,
        "sm_occupancy": load.occupancy / 100,
        "tensor_active": load.tensor / 100,
        "fp32_active": load.fp32 / 100,
        "dram_active": load.dram / 100,
        "pcie_rx_bytes_s": load.pcie_rx * MIB,
    }


def recording(path, *devices, memory_gib=2, command=("python", "job.py"), **more):
    """A job on H200s: for each device, the kind of load in each second."""
    model = MODELS["h200"]
    total, used = model.memory_mib * MIB, int(memory_gib * GIB)
    records = [Header(subject="job", host="lab", simulated=True, started=1e9, command=command)]
    for index, kinds in enumerate(devices):
        sizes = {"sm_count": 132, "memory_bytes": total, "gpu_memory_bytes": total}
        names = {"name": model.name, "gpu_name": model.name}
        records.append(DeviceInfo(device=str(index), profiles=model.profiles, **names, **sizes))
        held = {"memory_used_bytes": used, "memory_total_bytes": total, "job_memory_bytes": used}
        records += [
            Point(
                device=str(index),
                time=1e9 + second,
                seconds=1,
                job_processes=1,
                **(counters(kind) | held | more),
            )
            for second, kind in enumerate(kinds, 1)
        ]
    with path.open("wb") as file:
        append(file, [*records, End(time=1e9 + len(devices[0]), exit_code=0)])
    return path


def workloads_file(folder, **workloads):
    entries = [{"name": name, **keys} for name, keys in workloads.items()]
    path = folder / "workloads.yaml"
    path.write_text(json.dumps({"version": "v1", "workloads": entries}))
    return path


def read_workloads(text, source):
    return workloads_in(Document(text, source))
