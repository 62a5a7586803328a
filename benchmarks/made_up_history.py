"""Made-up histories of any length, with known totals."""

import random
import time
from collections import Counter

import msgspec

from gpuyard.model.catalog import MODELS
from gpuyard.model.units import GIB, MIB
from gpuyard.profile.recording.records import DeviceInfo, Header
from gpuyard.usage.history_format import JobRun, Minute, Opening, Part

# Each user's command, usual SM activity, memory in GiB, and how keen they are on a device.
USERS = {
    "vision": ("python train.py --config resnet.yaml", 0.85, 8, 5),
    "speech": ("python serve.py --port 8000", 0.012, 3, 3),
    "physics": ("lmp -in melt.lammps", 0.55, 6, 2),
    "course": ("jupyter-lab --no-browser", 0.0, 2, 2),
}
WATTS = 300


def device_info(label, profile=None):
    """An H100, or a slice of one."""
    model = MODELS["h100"]
    part = next((one for one in model.profiles if one.name == profile), None)
    return DeviceInfo(
        device=label,
        name=profile or model.name,
        gpu_name=model.name,
        gpu_memory_bytes=model.memory_mib * MIB,
        sm_count=(part or model).sm_count,
        memory_bytes=part.memory_bytes if part else model.memory_mib * MIB,
        profiles=model.profiles,
    )


def write_file(folder, started, lines, released=False):
    """One hour's file. With `released`, its first line is as the first release wrote it."""
    known = {"subject": "node", "host": "lab", "simulated": True, "started": started}
    opening = Header(**known) if released else Opening(**known, leases=True)
    stamp = time.strftime("%Y%m%dT%H%M%S", time.gmtime(started))
    path = folder / f"gpuyard-{stamp}.000Z-lab.jsonl"
    folder.mkdir(exist_ok=True)
    path.write_bytes(msgspec.json.Encoder().encode_lines([opening, *lines]))
    return path


def write_history(folder, devices, start, hours, released=False):
    """Jobs of about four hours on every device, with noisy readings. Gives the true hours."""
    chance, truth, running = random.Random(1), Counter(), {}
    for hour in range(hours):
        began = start + 3600 * hour
        for info in devices:
            if info.device not in running or chance.random() < 0.25:
                running[info.device] = _new_run(chance, began)
        runs = tuple(run for run in running.values() if run)
        lines = [
            _minute(chance, info, running[info.device], began + 60 * minute, truth, released)
            for minute in range(1, 61)
            for info in devices
        ]
        if not released:
            lines[0].runs = runs
            lines[0].waits = tuple((run.user, run.waited_s) for run in runs if run.started == began)
            truth["waited"] += sum(seconds for _, seconds in lines[0].waits) / 3600
        write_file(folder, began, [*devices, *lines], released)
    return truth


def _new_run(chance, began):
    weekend = time.gmtime(began).tm_wday >= 5
    if chance.random() < (0.55 if weekend else 0.15):
        return None
    (user,) = chance.choices(list(USERS), [keen for *_, keen in USERS.values()])
    return JobRun(
        id=f"{chance.getrandbits(32):08x}",
        kind="lease",
        user=user,
        pid=chance.randrange(1000, 99999),
        command=USERS[user][0],
        started=began,
        waited_s=chance.choice([0, 0, 0, 600, 2400]),
    )


def _minute(chance, info, run, at, truth, released):
    _, level, gib, _ = USERS[run.user] if run else ("", 0, 0, 0)
    sm, share = round(level * chance.uniform(0.8, 1), 4), (info.slices or 7) / 7
    minute = Minute(
        device=info.device,
        time=at + round(chance.random(), 3) / 10,
        seconds=round(chance.uniform(59.99, 60.01), 3),
        gr_active=round(chance.uniform(0.9, 1), 4) if sm else 0.0,
        sm_active=sm,
        tensor_active=round(sm * chance.uniform(0.3, 0.5), 4),
        dram_active=round(sm * chance.uniform(0.2, 0.3), 4),
        power_w=round(WATTS * chance.uniform(0.9, 1.1), 4),
        memory_used_bytes=gib * GIB,
    )
    if run:
        minute.users, minute.parts = (run.user,), () if released else (Part(run.id),)
        truth[run.user] += share / 60
        truth["held"] += share / 60
        truth["used"] += sm * share / 60
    return minute
