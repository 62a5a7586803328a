"""Layouts with their placements, by GPU UUID, in mig-parted's checkpoint format."""

from collections.abc import Iterable, Sequence
from typing import Literal

import msgspec
from msgspec import Struct, field

from gpuyard.formats.document import Document
from gpuyard.mig.config.config_goal import mode_layout
from gpuyard.mig.plan import grid
from gpuyard.mig.plan.solve import require_placements
from gpuyard.mig.plan.steps import Goal, require_readable
from gpuyard.model.catalog import COMPUTE_PROFILE_INDEX
from gpuyard.model.errors import BadInput, GpuyardError
from gpuyard.model.gpu import Gpu
from gpuyard.model.layout import Compute, Layout, Slice, enabled_with, layout_of

VERSION = "v1"

# Besides one enum for each size, NVML has a second 1-slice and a second 7-slice profile.
_COMPUTE_SLICES = {index: slices for slices, index in COMPUTE_PROFILE_INDEX.items()} | {7: 1, 8: 7}


class _Compute(Struct, frozen=True):
    index: int = field(name="ProfileID")
    engines: int = field(name="EngProfileID", default=0)

    @property
    def slices(self) -> int:
        return _COMPUTE_SLICES.get(self.index, 0)


class _SavedPlacement(Struct, frozen=True, rename="pascal"):
    start: int
    size: int


class _Instance(Struct, frozen=True, rename="pascal"):
    index: int = field(name="ProfileID")  # NVML's enum, not the id that nvidia-smi shows
    placement: _SavedPlacement
    compute_instances: tuple[_Compute, ...] | None


class SavedGpu(Struct, frozen=True, rename="pascal"):
    """One GPU's layout. Empty lists are None, as mig-parted writes them."""

    uuid: str = field(name="UUID")
    mig_mode: Literal[0, 1]
    gpu_instances: tuple[_Instance, ...] | None

    @property
    def spots(self) -> set[tuple[int, int]]:
        """The profile enum and the start of each instance."""
        return {(one.index, one.placement.start) for one in self.gpu_instances or ()}

    @property
    def shape(self) -> object:
        """Equal for layouts that differ only in order, or in like compute profiles."""
        return self.mig_mode, {
            (one.index, one.placement, tuple(sorted(c.slices for c in one.compute_instances or ())))
            for one in self.gpu_instances or ()
        }


class _SavedState(Struct, rename="pascal"):
    devices: tuple[SavedGpu, ...] | None


class _File(Struct, rename="pascal"):
    version: str
    mig_state: _SavedState


def save(gpu: Gpu, layout: Layout) -> SavedGpu:
    """`layout`, in the form that outlives ids and indices."""
    instances = tuple(
        _Instance(
            part.profile.index,
            _SavedPlacement(part.start or 0, part.profile.size),
            tuple(
                _Compute(COMPUTE_PROFILE_INDEX[c.slices] if c.index is None else c.index)
                for c in part.computes
            )
            or None,
        )
        for part in layout.slices
    )
    return SavedGpu(gpu.uuid or "", 1 if layout.enabled else 0, instances or None)


def checkpoint_of(gpus: Iterable[Gpu]) -> tuple[SavedGpu, ...]:
    """The present layout of every GPU that has MIG."""
    saved = []
    for gpu in gpus:
        require_readable(gpu)
        if gpu.mig_enabled:
            require_placements(gpu)
        if gpu.mig:
            saved.append(save(gpu, layout_of(gpu)))
    return tuple(saved)


def write_checkpoint(saved: Iterable[SavedGpu]) -> str:
    """One line of JSON."""
    return msgspec.json.encode(_File(VERSION, _SavedState(tuple(saved) or None))).decode() + "\n"


def read_checkpoint(text: str, source: str) -> tuple[SavedGpu, ...]:
    """The GPUs of a checkpoint file."""
    document = Document(text, source)
    document.require_version(VERSION, "Version")
    saved = document.convert(_File).mig_state.devices or ()
    if len({one.uuid for one in saved}) < len(saved):
        raise BadInput(f"{source} holds one GPU twice. Keep one of them.")
    return saved


def checkpoint_goal(saved: Sequence[SavedGpu], mode_only: bool = False) -> Goal:
    """The goal of `mig restore`: each saved GPU as it was, placements included."""

    def layouts(gpus: Sequence[Gpu]) -> dict[int, Layout]:
        by_uuid = {gpu.uuid: gpu for gpu in gpus}
        if missing := [one.uuid for one in saved if one.uuid not in by_uuid]:
            raise GpuyardError(
                f"this node has no {', '.join(missing)}. A checkpoint belongs to the GPUs it was "
                "taken from; for others, use `gpuyard mig export` and `apply`."
            )
        return {(gpu := by_uuid[one.uuid]).index: restored(one, gpu, mode_only) for one in saved}

    return layouts


def restored(saved: SavedGpu, gpu: Gpu, mode_only: bool = False) -> Layout:
    """The saved layout in terms of the GPU's profiles, once the driver lists them."""
    if saved.mig_mode and gpu.mig is None:
        raise BadInput(f"the checkpoint has MIG on for GPU {gpu.index}, which has no MIG.")
    if mode_only or not saved.mig_mode or not (gpu.profiles or gpu.mig_enabled):
        return mode_layout(gpu, bool(saved.mig_mode))
    require_placements(gpu)
    slices = [_slice(one, gpu) for one in saved.gpu_instances or ()]
    profiles = [part.profile for part in slices]
    problem = grid.broken_limit({profile: profiles.count(profile) for profile in profiles})
    if grid.units_of(slices).bit_count() != sum(profile.size for profile in profiles):
        problem = "its instances overlap"
    if problem:
        raise BadInput(f"the checkpoint of GPU {gpu.index} cannot exist: {problem}.")
    return enabled_with(slices)


def _slice(saved: _Instance, gpu: Gpu) -> Slice:
    profile = next((one for one in gpu.profiles if one.index == saved.index), None)
    computes = tuple(Compute(one.slices, one.index) for one in saved.compute_instances or ())
    if profile is None or saved.placement.start not in profile.starts:
        raise BadInput(
            f"GPU {gpu.index} has no profile {saved.index} that starts at {saved.placement.start}. "
            "A checkpoint's ProfileID is NVML's enum (2 for 3g), not the id nvidia-smi shows."
        )
    sizes = [compute.slices for compute in computes]
    if not all(sizes) or sum(sizes) > profile.slices:
        indices = [compute.index for compute in computes]
        raise BadInput(f"the checkpoint's compute profiles {indices} do not fit a {profile.name}.")
    return Slice(profile, saved.placement.start, computes)
