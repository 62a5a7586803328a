"""The format of `gpus/*.yaml`: what all GPUs of one model share. An unpublished figure is left out.

`products` gives each name that the driver reports its PCI device and vendor ids. Clocks and power
are those of the first product.
"""

import msgspec
import yaml
from msgspec import Struct

from gpuyard.model.gpu_model import GpuModel
from gpuyard.model.profile import Profile, parse_profile_name
from gpuyard.model.units import MIB

# Of its share of the GPU's memory, a slice has this much or more in every published listing.
_LEAST_USABLE = 0.86


class _ProfileRow(Struct, kw_only=True, forbid_unknown_fields=True):
    """A row of `nvidia-smi mig -lgip` and `-lgipp`. `index` is NVML's enum."""

    id: int | None = None
    index: int
    most: int
    mib: int | None = None
    sms: int | None = None
    size: int
    starts: tuple[int, ...]


class _File(Struct, kw_only=True, forbid_unknown_fields=True):
    products: dict[str, tuple[int, ...]]
    capability: tuple[int, int]
    memory_mib: int
    sm_count: int
    max_clock_mhz: int | None = None
    memory_clock_mhz: int | None = None
    power_limit_w: int | None = None
    pcie_generation: int
    driver_miscounts: bool = False
    profiles: dict[str, _ProfileRow] = {}


def parse_model(text: str) -> tuple[GpuModel, dict[str, tuple[int, ...]]]:
    """The model, named for its first product, and all its products."""
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    file = msgspec.convert(yaml.load(text, loader), _File)
    facts = msgspec.structs.asdict(file)
    del facts["products"], facts["profiles"]
    model = GpuModel(
        name=next(iter(file.products)),
        pci_device_ids=tuple(dict.fromkeys(one for ids in file.products.values() for one in ids)),
        profiles=tuple(_profile(name, row, file) for name, row in file.profiles.items()),
        estimated=not all(row.mib and row.sms for row in file.profiles.values()),
        **facts,
    )
    return model, file.products


def _profile(name: str, row: _ProfileRow, file: _File) -> Profile:
    """A size that is left out is estimated, on the low side, from the profile's share."""
    slices = parse_profile_name(name).slices
    units = max(other.size for other in file.profiles.values())
    whole = row.size == units
    usable = 0.96 if whole else _LEAST_USABLE
    memory_mib = row.mib or int(file.memory_mib * row.size / units * usable) // 128 * 128
    sm_count = row.sms or (file.sm_count if whole else file.sm_count * slices // units // 2 * 2)
    return Profile(
        name=name,
        id=row.index if row.id is None else row.id,
        index=row.index,
        slices=slices,
        max_instances=row.most,
        memory_bytes=memory_mib * MIB,
        sm_count=sm_count,
        starts=row.starts,
        size=row.size,
    )
