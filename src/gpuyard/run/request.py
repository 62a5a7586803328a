"""The kinds of request, and what each would be granted of a device."""

from contextlib import suppress
from typing import ClassVar, NamedTuple

from msgspec import Struct

from gpuyard.model.caps import Caps, SmShare, sms_for, soft_capacity_bytes
from gpuyard.model.demand import Demand
from gpuyard.model.errors import BadInput
from gpuyard.model.gpu import Device
from gpuyard.model.profile import find_profile, parse_profile_name
from gpuyard.model.units import format_size


class Grant(NamedTuple):
    """What one process gets: all of its `devices`, or `caps` of one, which MPS holds if `soft`.

    One in the `background` is only lent. A job `awaits_turn` if others like it have the room now.
    """

    devices: tuple[Device, ...]
    caps: Caps | None = None
    soft: bool = False
    carved: bool = False
    background: bool = False
    awaits_turn: bool = False

    @property
    def device(self) -> Device:
        """The first."""
        return self.devices[0]


class _Sized(Struct, frozen=True, kw_only=True):
    """A size, by any of memory, a MIG profile, and what a recording shows."""

    memory_bytes: int | None = None
    profile: str | None = None
    demand: Demand | None = None

    @property
    def least_bytes(self) -> int:
        return self.memory_bytes or (self.demand.memory_bytes if self.demand else 0)

    def __str__(self) -> str:
        kind = "a slice or GPU"
        if self.profile:
            kind = f"a {self.profile} slice"
        elif self.demand and self.demand.profiles:
            kind = f"a {self.demand.profiles[0]} slice or larger"
        return _with_memory(kind, self.least_bytes)


class Exclusive(_Sized, frozen=True, kw_only=True):
    """Devices to itself: any one, those `named`, so many whole `gpus`, or `each` that serves."""

    named: str | None = None
    gpus: int | None = None
    each: bool = False

    @property
    def count(self) -> int:
        """How many devices it needs."""
        return self.gpus or (self.demand.gpus if self.demand else 1)

    @property
    def needs_whole_gpu(self) -> bool:
        """Whether no slice will do."""
        return bool(self.gpus or (self.demand and not self.demand.profiles))

    def grant_on(self, device: Device) -> Grant | None:
        """None if `device` does not serve."""
        fits = own_memory_bytes(device) >= self.least_bytes and self._takes_kind_of(device)
        return Grant((device,)) if fits else None

    def _takes_kind_of(self, device: Device) -> bool:
        if not (device.instance and device.compute):
            return self.profile is None
        if self.needs_whole_gpu:
            return False
        slices = device.compute.profile.slices
        if self.demand and device.gpu.name == self.demand.gpu_name:
            return device.name in self.demand.profiles
        if self.demand:
            return slices >= min(parse_profile_name(name).slices for name in self.demand.profiles)
        if self.profile is None:
            return True
        if not self.profile.strip().isdecimal():
            parse_profile_name(self.profile)  # a misspelt name is an error, an absent one is not
        with suppress(BadInput):
            profile, wanted = find_profile(self.profile, device.gpu.profiles, "")
            return (profile.name, wanted) == (device.instance.profile.name, slices)
        return False

    def __str__(self) -> str:
        if self.named and not (self.least_bytes or self.profile):
            return f"device {self.named}"
        if not self.needs_whole_gpu:
            return super().__str__()
        kind = f"{self.count} whole GPUs" if self.count > 1 and not self.named else "a whole GPU"
        return _with_memory(kind, self.least_bytes)


class Soft(_Sized, frozen=True, kw_only=True):
    """A soft slice of that size, on any device or the one `named`."""

    named: str | None = None
    sms: SmShare | None = None
    count: ClassVar = 1
    each: ClassVar = False

    def caps_on(self, device: Device) -> Caps:
        """Whether it has room for them or not. Raises if it has no such profile."""
        memory_bytes, share = self.least_bytes, self.sms
        if self.profile:
            profile, slices = find_profile(self.profile, device.gpu.profiles, device.gpu.name or "")
            memory_bytes = memory_bytes or profile.memory_bytes
            share = share or SmShare(profile.sm_count * slices // profile.slices)
        elif self.demand and not share:
            share = sms_for(self.demand, device.gpu.sm_count)
        if share and not device.sm_count:
            raise BadInput(f"the SM count of device {device.label} is unknown. Cap only --mem.")
        return Caps(memory_bytes, share.of(device.sm_count or 0) if share else None)

    def grant_on(self, device: Device) -> Grant | None:
        """None if `device` cannot hold it."""
        with suppress(BadInput):
            caps = self.caps_on(device)
            has_sms = (caps.sms or 0) <= (device.sm_count or 0)
            if has_sms and caps.memory_bytes <= soft_capacity_bytes(device):
                return Grant((device,), caps, soft=True)
        return None

    def __str__(self) -> str:
        sizes = (self.profile, self.least_bytes and format_size(self.least_bytes), self.sms)
        return f"a soft slice of {' and '.join(str(size) for size in sizes if size)}"


class Reserved(Struct, frozen=True, kw_only=True):
    """Memory on a GPU without MIG, beside other jobs. Nothing holds the job to it."""

    least_bytes: int
    named: str | None = None
    count: ClassVar = 1
    each: ClassVar = False

    def grant_on(self, device: Device) -> Grant | None:
        """None if `device` cannot hold it."""
        fits = not device.instance and own_memory_bytes(device) >= self.least_bytes
        return Grant((device,), Caps(self.least_bytes)) if fits else None

    def __str__(self) -> str:
        return f"{format_size(self.least_bytes)} of a GPU without MIG"


class Background(Struct, frozen=True, kw_only=True):
    """Memory and time that other jobs leave unused, on any device or the one `named`."""

    least_bytes: int
    named: str | None = None
    count: ClassVar = 1
    each: ClassVar = False

    def grant_on(self, device: Device) -> Grant | None:
        """None if `device` cannot hold it."""
        fits = soft_capacity_bytes(device) >= self.least_bytes
        return Grant((device,), Caps(self.least_bytes), background=True) if fits else None

    def __str__(self) -> str:
        return f"a device with {format_size(self.least_bytes)} to borrow"


class Carved(_Sized, frozen=True, kw_only=True):
    """A new MIG slice of that size, which goes when the job does."""

    named: ClassVar = None
    each: ClassVar = False


OfExisting = Exclusive | Soft | Reserved | Background
Request = OfExisting | Carved


def own_memory_bytes(device: Device) -> int:
    """The compute instances of one GPU instance share its memory, so each counts on a part."""
    return (device.memory_bytes or 0) // (len(device.instance.computes) if device.instance else 1)


def _with_memory(kind: str, memory_bytes: int) -> str:
    return f"{kind} with {format_size(memory_bytes)}" if memory_bytes else kind
