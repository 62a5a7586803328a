"""The CPU sockets of the simulated /sys."""

from pathlib import Path

from gpuyard.model.cpus import format_cpus, parse_cpus
from gpuyard.sim.state import State
from gpuyard.sim.sysfs import described_topology


def write_sockets(root: Path, state: State) -> None:
    """One file for each socket, under its first CPU."""
    described = [parse_cpus(text) or () for text in state.description.sockets]
    for cpus in filter(None, described or _usual(state)):
        folder = root / f"sys/devices/system/cpu/cpu{cpus[0]}/topology"
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "core_siblings_list").write_text(f"{format_cpus(cpus)}\n")


def _usual(state: State) -> list[tuple[int, ...]]:
    """Linux numbers every socket's first threads, then every socket's second ones."""
    near = {gpu.cpus for gpu in described_topology(state).gpus if gpu.cpus}
    if len(near) < 2:
        return list(near)
    count = max(map(max, near)) + 1
    cores = count // 2 if all("," in format_cpus(cpus) for cpus in near) else count
    return [
        tuple(c for c in range(count) if (c % cores >= cores // 2) == second) for second in (0, 1)
    ]
