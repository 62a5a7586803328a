"""The constants of a GPU's model that only a snapshot needs."""

from typing import Any

import pynvml

from gpuyard.node.node import Node
from gpuyard.node.nvml import ask

# Each fact's entry point, its argument, and what its answer is divided by.
_FACTS: dict[str, tuple[str, tuple[Any, ...], int]] = {
    "max_clock_mhz": ("nvmlDeviceGetMaxClockInfo", (pynvml.NVML_CLOCK_SM,), 1),
    "memory_clock_mhz": ("nvmlDeviceGetMaxClockInfo", (pynvml.NVML_CLOCK_MEM,), 1),
    "power_limit_w": ("nvmlDeviceGetEnforcedPowerLimit", (), 1000),
    "pcie_generation": ("nvmlDeviceGetMaxPcieLinkGeneration", (), 1),
}


def read_cuda_version() -> int | None:
    """The newest CUDA that the connected driver runs, as NVML writes it: 13000 is 13.0."""
    version: int | None = ask({}, "", pynvml.nvmlSystemGetCudaDriverVersion)
    return version


def read_model_facts(node: Node, index: int, refused: dict[str, int]) -> dict[str, int]:
    """The facts that the driver gives. Each entry point that refuses goes into `refused`."""
    facts = {}
    for name, (call, args, unit) in _FACTS.items():
        try:
            facts[name] = getattr(pynvml, call)(node.handle(index), *args) // unit
        except pynvml.NVMLError as error:
            refused[call] = error.value
    return facts
