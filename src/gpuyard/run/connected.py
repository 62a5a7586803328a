"""The best-connected set of GPUs."""

from collections.abc import Sequence
from itertools import combinations
from math import comb

from gpuyard.model.gpu import Device
from gpuyard.model.topology import PCIE_PATHS, Topology

_MOST_SETS = 20_000  # all of 16 GPUs; beyond, only neighbours are tried


def best_connected(free: Sequence[Device], count: int, topology: Topology) -> list[Device]:
    """The set with the best worst pair, then the best sum, that leaves the best rest."""
    position = {site.index: at for at, site in enumerate(topology.gpus)}
    socket = {member: group for group in topology.groups("NODE") for member in group}
    places = [position[device.gpu.index] for device in free]

    def closeness(a: int, b: int) -> int:
        if width := topology.nvlinks(a, b):
            return 100 * width + (b in socket[a])
        return 10 * (len(PCIE_PATHS) - PCIE_PATHS.index(topology.links[a][b])) + (b in socket[a])

    near = {(i, j): closeness(places[i], places[j]) for i, j in combinations(range(len(free)), 2)}

    def merit(chosen: Sequence[int]) -> tuple[int, int, int]:
        pairs = [near[pair] for pair in combinations(chosen, 2)]
        rest = combinations([at for at in range(len(free)) if at not in chosen], 2)
        return min(pairs, default=0), sum(pairs), sum(near[pair] for pair in rest)

    sets: list[Sequence[int]] = [range(at, at + count) for at in range(len(free) - count + 1)]
    if comb(len(free), count) <= _MOST_SETS:
        sets = list(combinations(range(len(free)), count))
    return [free[at] for at in max(sets, key=merit)]
