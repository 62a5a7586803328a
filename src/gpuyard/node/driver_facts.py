"""What a container image's requirements are compared with."""

from collections.abc import Sequence

import pynvml

from gpuyard.model.cuda import Driver
from gpuyard.model.gpu import Gpu
from gpuyard.node.model_facts import read_cuda_version
from gpuyard.node.node import Node
from gpuyard.node.nvml import ask

# nvmlBrandType_t, in the words of NVIDIA_REQUIRE_CUDA.
_BRANDS = (
    *("unknown", "quadro", "tesla", "nvs", "grid", "geforce", "titan", "vapps", "vpc", "vcs"),
    *("vws", "cloudgaming", "quadrortx", "nvidiartx", "nvidia", "geforcertx", "titanrtx"),
)


def read_driver(node: Node, gpus: Sequence[Gpu]) -> Driver:
    """The driver's version, its CUDA, and the brand of the first of `gpus`."""
    version = node.driver_version()
    cuda = read_cuda_version()
    brand = ask({}, "", pynvml.nvmlDeviceGetBrand, node.handle(gpus[0].index)) if gpus else None
    return Driver(
        version=version,
        cuda=(cuda // 1000, cuda % 1000 // 10) if cuda else None,
        brand=dict(enumerate(_BRANDS)).get(-1 if brand is None else brand),
    )
