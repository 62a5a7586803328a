"""Which slices, or whole GPUs, serve a workload."""

from collections.abc import Sequence

from msgspec import Struct

from gpuyard.fitting.workload import Workload
from gpuyard.model.caps import Caps
from gpuyard.model.crowd import Crowd
from gpuyard.model.errors import BadInput, GpuyardError
from gpuyard.model.gpu import Device, Gpu
from gpuyard.model.profile import Profile, find_profile, parse_profile_name
from gpuyard.model.units import format_size


class Model(Struct, frozen=True, cache_hash=True):
    """What makes GPUs interchangeable."""

    name: str
    memory_bytes: int
    profiles: tuple[Profile, ...]
    sm_count: int | None = None


class Slot(Struct, frozen=True, cache_hash=True):
    """A place for one job: a slice of a model, or with no `profile` a whole GPU."""

    model: Model
    profile: Profile | None

    @property
    def memory_bytes(self) -> int:
        """Its real memory, which is less than a profile's name says."""
        return (self.profile or self.model).memory_bytes

    @property
    def size(self) -> int:
        """Memory in GiB and compute slices together, as a small whole number."""
        return (self.memory_bytes >> 30) + (self.profile.slices if self.profile else 8)

    @property
    def order(self) -> tuple[int, str, str]:
        """A key that puts the smallest first, and no two kinds level."""
        return self.size, self.model.name, self.profile.name if self.profile else ""


class Need(Struct, frozen=True, cache_hash=True):
    """A job takes `width` of any one of `slots`. Only whole GPUs are taken several at a time."""

    slots: tuple[Slot, ...]
    width: int = 1


class Assignment(Struct, frozen=True):
    """One replica on a slice or a whole GPU. A job of several GPUs has one for each.

    With `caps`, it has a soft slice of its slot, and its lease has its `crowd`. `device` is set
    where that exists already.
    """

    workload: Workload
    replica: int
    gpu: int
    slot: Slot
    caps: Caps | None = None
    device: str | None = None
    running: bool = False
    crowd: Crowd | None = None

    @property
    def name(self) -> str:
        """`chat/0`."""
        return f"{self.workload.name}/{self.replica}"

    @property
    def sms(self) -> int | None:
        """Its SMs. None on a soft slice that has no cap on them."""
        if self.caps:
            return self.caps.sms
        return (self.slot.profile or self.slot.model).sm_count

    @property
    def kind(self) -> str:
        """`1g.10gb`, `32 SMs` or `whole`."""
        if self.caps:
            return f"{self.caps.sms} SMs" if self.caps.sms else "any SMs"
        return self.slot.profile.name if self.slot.profile else "whole"

    @property
    def memory_bytes(self) -> int:
        """Its memory."""
        return (self.caps or self.slot).memory_bytes

    def wastes_a_gpu(self, headroom: float) -> bool:
        """Whether it has a whole GPU of which a slice would serve."""
        need = need_of(self.workload, [self.slot.model], headroom)
        return not self.slot.profile and any(slot.profile for slot in need.slots)


def slot_of(device: Device) -> Slot:
    """The kind of place that a device is."""
    return Slot(model_of(device.gpu), device.instance.profile if device.instance else None)


def model_of(gpu: Gpu) -> Model:
    """Under MIG only root reads a GPU's memory; its largest slice is a lower bound."""
    largest = max((profile.memory_bytes for profile in gpu.profiles), default=0)
    return Model(gpu.name or "?", gpu.memory_bytes or largest, gpu.profiles, gpu.sm_count)


def memory_of(workload: Workload) -> int | None:
    """What one replica uses, where that is known."""
    return workload.least_bytes or None


def need_of(workload: Workload, models: Sequence[Model], headroom: float) -> Need:
    """Every slot that serves, so that a job may take a larger one where that packs better."""
    least_bytes = (memory_of(workload) or 0) * (1 + headroom)
    slots = tuple(
        slot
        for model in models
        for slot in _slots(workload, model)
        if slot.memory_bytes >= least_bytes
        # On the model it ran on, a recording's own profiles allow for its memory.
        or (_measured_on(workload, model) and not workload.memory_bytes)
    )
    if not slots:
        raise _unserved(workload, models, headroom)
    return Need(slots, workload.gpus or (workload.demand.gpus if workload.demand else 1))


def _measured_on(workload: Workload, model: Model) -> bool:
    return workload.demand is not None and workload.demand.gpu_name == model.name


def _slots(workload: Workload, model: Model) -> list[Slot]:
    most = max((profile.slices for profile in model.profiles), default=0)
    # A slice of everything is a whole GPU with fewer SMs and no NVLink.
    plain = [p for p in model.profiles if p.slices < most and not _suffix(p)]
    if workload.gpus or (workload.demand and not workload.demand.profiles):
        serving = []
    elif workload.demand and _measured_on(workload, model):
        serving = [profile for profile in plain if profile.name in workload.demand.profiles]
    elif workload.demand:
        least = min(parse_profile_name(name).slices for name in workload.demand.profiles)
        serving = [profile for profile in plain if profile.slices >= least]
    elif workload.profile:
        try:
            named, _ = find_profile(workload.profile, model.profiles, model.name)
        except BadInput:
            return []
        serving = [
            p for p in model.profiles if p == named or (p.slices < most and _covers(p, named))
        ]
    else:
        serving = plain
    least_sms = workload.sms.of(model.sm_count) if workload.sms and model.sm_count else 0
    if least_sms > (model.sm_count or 0):
        return []
    serving = [profile for profile in serving if profile.sm_count >= least_sms]
    return [Slot(model, profile) for profile in (*serving, None)]


def _covers(larger: Profile, named: Profile) -> bool:
    enough = larger.slices >= named.slices and larger.memory_bytes >= named.memory_bytes
    return enough and _suffix(larger) == _suffix(named)


def _suffix(profile: Profile) -> str:
    return profile.name.partition("gb")[2]


def _unserved(workload: Workload, models: Sequence[Model], headroom: float) -> GpuyardError:
    if workload.profile and not any(_slots(workload, model) for model in models):
        try:
            find_profile(workload.profile, models[0].profiles, models[0].name)
        except BadInput as error:
            return BadInput(f"{workload.name}: {error}")
    if workload.sms and not any(_slots(workload, model) for model in models):
        return BadInput(f"{workload.name}: no GPU here has {workload.sms}.")
    largest = max(model.memory_bytes for model in models)
    needed = (memory_of(workload) or 0) * (1 + headroom)
    return GpuyardError(
        f"{workload.name} needs {format_size(needed)} with {headroom:.0%} headroom, and the "
        f"largest GPU has {format_size(largest)}: {format_size(needed - largest)} short.\n"
        "MIG is the wrong tool for it: a job cannot span slices. If it can span whole GPUs, give "
        f"it `gpus: {-int(-needed * (workload.gpus or 1) // largest)}` in place of its memory."
    )
