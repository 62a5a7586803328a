"""Built-in tables of GPU models: what the simulator offers, and what stands in, as provisional,
where a driver will not list its MIG profiles.

The figures are those of `nvidia-smi mig -lgip` and `-lgipp`. Slice memory moves by a few
percent between drivers.
"""

from typing import Annotated

from msgspec import Meta, Struct

from gpuyard.model.profile import ComputeProfile, Profile, parse_profile_name
from gpuyard.model.units import MIB


class GpuModel(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What all GPUs of one model share."""

    name: str
    pci_device_ids: Annotated[tuple[int, ...], Meta(min_length=1)]
    capability: tuple[int, int]
    memory_mib: int
    sm_count: int
    max_clock_mhz: int
    memory_clock_mhz: int
    power_limit_w: int
    pcie_generation: int = 4
    profiles: tuple[Profile, ...] = ()


# NVML's enum for a compute instance of so many slices.
COMPUTE_PROFILE_INDEX = {1: 0, 2: 1, 3: 2, 4: 3, 7: 4, 8: 5, 6: 6}


def _profiles(*rows: tuple[str, int, int, int, int, int, range, int]) -> tuple[Profile, ...]:
    """Rows of name, id, enum index, most instances, MiB, SMs, starts and size."""
    return tuple(
        Profile(
            name=name,
            id=profile_id,
            index=index,
            slices=parse_profile_name(name).slices,
            max_instances=most,
            memory_bytes=memory_mib * MIB,
            sm_count=sm_count,
            starts=tuple(starts),
            size=size,
        )
        for name, profile_id, index, most, memory_mib, sm_count, starts, size in rows
    )


def _seven_slices(
    gb: tuple[int, int, int, int], mib: tuple[int, int, int, int], sms: tuple[int, ...]
) -> tuple[Profile, ...]:
    """The A100's table, which later models keep with other sizes (an eighth up to the whole)."""
    return _profiles(
        (f"1g.{gb[0]}gb", 19, 0, 7, mib[0], sms[0], range(7), 1),
        (f"1g.{gb[0]}gb+me", 20, 7, 1, mib[0], sms[0], range(7), 1),
        (f"1g.{gb[1]}gb", 15, 9, 4, mib[1], sms[1], range(0, 8, 2), 2),
        (f"2g.{gb[1]}gb", 14, 1, 3, mib[1], sms[2], range(0, 6, 2), 2),
        (f"3g.{gb[2]}gb", 9, 2, 2, mib[2], sms[3], range(0, 8, 4), 4),
        (f"4g.{gb[2]}gb", 5, 3, 1, mib[2], sms[4], range(1), 4),
        (f"7g.{gb[3]}gb", 0, 4, 1, mib[3], sms[5], range(1), 8),
    )


_A100_SMS = (14, 14, 28, 42, 56, 98)
_HOPPER_SMS = (16, 26, 32, 60, 64, 132)

MODELS = {
    "a100-40gb": GpuModel(
        name="NVIDIA A100-SXM4-40GB",
        pci_device_ids=(0x20B010DE, 0x20B110DE, 0x20F110DE),
        capability=(8, 0),
        memory_mib=40960,
        sm_count=108,
        max_clock_mhz=1410,
        memory_clock_mhz=1215,
        power_limit_w=400,
        profiles=_seven_slices((5, 10, 20, 40), (4864, 9856, 19968, 40192), _A100_SMS),
    ),
    "a100-80gb": GpuModel(
        name="NVIDIA A100-SXM4-80GB",
        pci_device_ids=(0x20B210DE, 0x20B510DE),
        capability=(8, 0),
        memory_mib=81920,
        sm_count=108,
        max_clock_mhz=1410,
        memory_clock_mhz=1593,
        power_limit_w=400,
        profiles=_seven_slices((10, 20, 40, 80), (9728, 19968, 40192, 80896), _A100_SMS),
    ),
    "a30": GpuModel(
        name="NVIDIA A30",
        pci_device_ids=(0x20B710DE,),
        capability=(8, 0),
        memory_mib=24576,
        sm_count=56,
        max_clock_mhz=1440,
        memory_clock_mhz=1215,
        power_limit_w=165,
        profiles=_profiles(
            ("1g.6gb", 14, 0, 4, 5952, 14, range(4), 1),
            ("1g.6gb+me", 21, 7, 1, 5952, 14, range(4), 1),
            ("2g.12gb", 5, 1, 2, 11968, 28, range(0, 4, 2), 2),
            ("2g.12gb+me", 6, 8, 1, 11968, 28, range(0, 4, 2), 2),
            ("4g.24gb", 0, 3, 1, 24000, 56, range(1), 4),
        ),
    ),
    "h100": GpuModel(
        name="NVIDIA H100 80GB HBM3",
        pci_device_ids=(0x233010DE,),
        capability=(9, 0),
        memory_mib=81559,
        sm_count=132,
        max_clock_mhz=1980,
        memory_clock_mhz=2619,
        power_limit_w=700,
        pcie_generation=5,
        profiles=_seven_slices((10, 20, 40, 80), (9984, 20096, 40448, 81152), _HOPPER_SMS),
    ),
    "h200": GpuModel(
        name="NVIDIA H200",
        pci_device_ids=(0x233510DE, 0x233B10DE),
        capability=(9, 0),
        memory_mib=143771,
        sm_count=132,
        max_clock_mhz=1980,
        memory_clock_mhz=3201,
        power_limit_w=700,
        pcie_generation=5,
        profiles=_seven_slices((18, 35, 71, 141), (16384, 33280, 71424, 143360), _HOPPER_SMS),
    ),
    "rtx-pro-6000": GpuModel(
        name="NVIDIA RTX PRO 6000 Blackwell Server Edition",
        pci_device_ids=(0x2BB510DE, 0x2BB110DE, 0x2BB410DE),
        capability=(12, 0),
        memory_mib=97887,
        sm_count=188,
        max_clock_mhz=2430,
        memory_clock_mhz=12481,
        power_limit_w=600,
        pcie_generation=5,
        profiles=_profiles(
            ("1g.24gb", 14, 0, 4, 24192, 46, range(0, 12, 3), 3),
            ("1g.24gb+me", 21, 7, 1, 24192, 46, range(0, 12, 3), 3),
            ("1g.24gb+gfx", 47, 10, 4, 24192, 46, range(0, 12, 3), 3),
            ("1g.24gb+me.all", 65, 15, 1, 24192, 46, range(0, 12, 3), 3),
            ("1g.24gb-me", 67, 13, 4, 24192, 46, range(0, 12, 3), 3),
            ("2g.48gb", 5, 1, 2, 48512, 94, range(0, 12, 6), 6),
            ("2g.48gb+gfx", 35, 11, 2, 48512, 94, range(0, 12, 6), 6),
            ("2g.48gb+me.all", 64, 16, 1, 48512, 94, range(0, 12, 6), 6),
            ("2g.48gb-me", 66, 14, 2, 48512, 94, range(0, 12, 6), 6),
            ("4g.96gb", 0, 3, 1, 97280, 188, range(1), 12),
            ("4g.96gb+gfx", 32, 12, 1, 97280, 188, range(1), 12),
        ),
    ),
    "v100": GpuModel(
        name="Tesla V100-SXM2-32GB",
        pci_device_ids=(0x1DB510DE,),
        capability=(7, 0),
        memory_mib=32768,
        sm_count=80,
        max_clock_mhz=1530,
        memory_clock_mhz=877,
        power_limit_w=300,
        pcie_generation=3,
    ),
    "t4": GpuModel(
        name="Tesla T4",
        pci_device_ids=(0x1EB810DE,),
        capability=(7, 5),
        memory_mib=15360,
        sm_count=40,
        max_clock_mhz=1590,
        memory_clock_mhz=5001,
        power_limit_w=70,
        pcie_generation=3,
    ),
    "rtx-4090": GpuModel(
        name="NVIDIA GeForce RTX 4090",
        pci_device_ids=(0x268410DE,),
        capability=(8, 9),
        memory_mib=24564,
        sm_count=128,
        max_clock_mhz=3105,
        memory_clock_mhz=10501,
        power_limit_w=450,
    ),
}


def model_with_pci_id(pci_device_id: int | None) -> GpuModel | None:
    """The built-in model with this device and vendor id."""
    return next((m for m in MODELS.values() if pci_device_id in m.pci_device_ids), None)


def usual_compute_profiles(profile: Profile) -> tuple[ComputeProfile, ...]:
    """The compute profiles that a GPU instance usually offers. Only a live one says for sure."""
    return tuple(
        ComputeProfile(
            name=profile.compute_name(slices),
            id=COMPUTE_PROFILE_INDEX[slices],
            index=COMPUTE_PROFILE_INDEX[slices],
            slices=slices,
            sm_count=profile.sm_count * slices // profile.slices,
            max_instances=profile.slices // slices,
        )
        for slices in (1, 2, 3, 4, 7)
        if slices <= profile.slices and (slices, profile.slices) != (3, 4)
    )
