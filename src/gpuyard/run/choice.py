"""Which devices serve a job, and which of the free ones it takes."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import combinations
from math import comb

from msgspec import Struct

from gpuyard.model.caps import Caps, SmShare, sms_for, soft_capacity_bytes
from gpuyard.model.catalog import usual_compute_profiles
from gpuyard.model.demand import Demand
from gpuyard.model.errors import BadInput
from gpuyard.model.gpu import ComputeInstance, Device, Gpu, Instance, held_bytes
from gpuyard.model.lease import Waiter
from gpuyard.model.profile import find_profile, parse_profile_name
from gpuyard.model.topology import PCIE_PATHS, Topology
from gpuyard.model.units import format_size
from gpuyard.run.company import Company, processes_text

_MOST_NAMED = 3
_MOST_SETS = 20_000  # all of 16 GPUs; beyond, only neighbours are tried


class NotInLayout(BadInput):
    """No device that exists now would serve, even if it were free."""


class Request(Struct, frozen=True, kw_only=True):
    """What a job asks for. With nothing set, any one device serves.

    `named` is a list of devices, all of which it needs. `gpus` is a number of whole GPUs. With
    `soft`, `sms`, `profile` and `demand` give the size of a soft slice, not the kind of device.
    """

    memory_bytes: int | None = None
    profile: str | None = None
    demand: Demand | None = None
    named: str | None = None
    gpus: int | None = None
    share: bool = False
    soft: bool = False
    sms: SmShare | None = None
    each: bool = False
    create: bool = False

    @property
    def least_bytes(self) -> int:
        """The memory that it needs on each device."""
        return self.memory_bytes or (self.demand.memory_bytes if self.demand else 0)

    @property
    def count(self) -> int:
        """How many devices it needs."""
        return self.gpus or (self.demand.gpus if self.demand else 1)

    @property
    def needs_whole_gpu(self) -> bool:
        """Whether no slice will do."""
        if self.soft:
            return False
        return bool(self.gpus or self.share or (self.demand and not self.demand.profiles))

    def caps_on(self, device: Device) -> Caps | None:
        """The part of `device` that it would take. None is all of it."""
        if not self.soft:
            return Caps(self.least_bytes) if self.share else None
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

    def __str__(self) -> str:
        if self.named and not (self.soft or self.least_bytes):
            return f"device {self.named}"
        return _wanted(self)


def serving(devices: Sequence[Device], request: Request, scope: str = "this node") -> list[Device]:
    """Those of `devices` that serve, free or not, smallest first. Refuses if too few do."""
    found = [device for device in devices if _serves(device, request)]
    if request.named and (small := [device for device in devices if device not in found]):
        verb = "cannot hold" if request.soft else "is not"
        raise BadInput(f"device {small[0].label} {verb} {_wanted(request)}. Name another.")
    if not found and request.soft and request.profile and devices:
        request.caps_on(devices[0])  # its error names the profiles that there are
    if len(found) < request.count:
        kinds = dict.fromkeys(f"{d.name} ({format_size(own_memory_bytes(d))})" for d in devices)
        wants_slice = not (request.needs_whole_gpu or request.soft)
        can_carve = wants_slice and any(device.gpu.mig for device in devices)
        advice = " With MIG on, root can add --create." if can_carve else ""
        raise NotInLayout(
            f"the job needs {_wanted(request)}, and {scope} has {len(found) or 'none'}.\n"
            f"It has {', '.join(kinds) or 'no device'}.{advice}"
        )
    if request.named:
        return found
    if request.each and any(device.instance for device in found):
        return [device for device in found if device.instance]
    if request.soft:  # a share of the SMs means a share of a GPU, where there is one
        found = [device for device in found if not device.instance] or found
    return sorted(found, key=_size)


def some_layout_serves(gpus: Sequence[Gpu], request: Request) -> bool:
    """Whether a change of partitions could give the job its devices."""

    def possible(gpu: Gpu) -> Iterator[Device]:
        yield Device(gpu)
        for profile in gpu.profiles:
            for kind in usual_compute_profiles(profile):
                compute = ComputeInstance(ci=0, profile=kind)
                yield Device(
                    gpu, Instance(gi=0, profile=profile, start=None, computes=(compute,)), compute
                )

    able = [gpu for gpu in gpus if any(_serves(device, request) for device in possible(gpu))]
    return len(able) >= request.count and any(gpu.mig for gpu in able)


def own_memory_bytes(device: Device) -> int:
    """The compute instances of one GPU instance share its memory, so each counts on a part."""
    return (device.memory_bytes or 0) // (len(device.instance.computes) if device.instance else 1)


def obstacle(company: Company, request: Request, ahead: Sequence[Waiter]) -> str | None:
    """Why the job cannot have the device now, if it cannot. Those `ahead` wait for it too."""
    device, holders = company.device, company.holders
    if device.gpu.needs_reset:
        return f"{device.gpu.needs_reset}; see `gpuyard doctor`"
    if drain := next((waiter for waiter in ahead if waiter.drain), None):
        return f"kept clear for a change of partitions: {drain}"
    caps = request.caps_on(device)
    if holders and not (caps and all(holder.memory_bytes for holder in holders)):
        return f"leased to {'; '.join(map(str, holders))}"
    if device.processes is None:
        return "its processes cannot be seen, so it may be in use"
    if why := company.refusal(caps, request.soft) if caps else _not_whole(company, request):
        return why
    if ahead:
        return f"promised to a job that waits: {', '.join(map(str, ahead[:_MOST_NAMED]))}"
    return None


def _not_whole(company: Company, request: Request) -> str | None:
    device = company.device
    if device.jobs:
        return f"in use by {processes_text(device.jobs[:1])}"
    if company.is_taken(soft=False):
        return "its compute mode is exclusive, and it has an MPS server"
    # Asking for exactly its size, as a replica on a whole GPU does, only names a kind of GPU.
    left = company.capacity_bytes(soft=False)
    if left < request.least_bytes < (device.memory_bytes or 0):
        return f"its display leaves only {format_size(left)}"
    return None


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


def _size(device: Device) -> tuple[int, int, bool, int]:
    """Of two like devices, one with media engines or a desktop is taken last."""
    media, desktop = "+" in (device.name or ""), held_bytes(device.displays)
    return own_memory_bytes(device), device.sm_count or 0, media, desktop


def _serves(device: Device, request: Request) -> bool:
    if request.soft:
        return _holds_caps(device, request)
    if own_memory_bytes(device) < request.least_bytes:
        return False
    if not (device.instance and device.compute):
        return request.profile is None
    if request.needs_whole_gpu:
        return False
    slices = device.compute.profile.slices
    if request.demand:
        least = min(parse_profile_name(name).slices for name in request.demand.profiles)
        listed = device.name in request.demand.profiles
        return listed if device.gpu.name == request.demand.gpu_name else slices >= least
    if request.profile is None:
        return True
    if not request.profile.strip().isdecimal():
        parse_profile_name(request.profile)  # a misspelt name is an error, an absent one is not
    with suppress(BadInput):
        profile, wanted = find_profile(request.profile, device.gpu.profiles, "")
        return (profile.name, wanted) == (device.instance.profile.name, slices)
    return False


def _holds_caps(device: Device, request: Request) -> bool:
    try:
        caps = request.caps_on(device)
    except BadInput:  # its model has no such profile
        return False
    assert caps
    return caps.memory_bytes <= soft_capacity_bytes(device) and (caps.sms or 0) <= (
        device.sm_count or 0
    )


def _wanted(request: Request) -> str:
    if request.soft:
        memory = format_size(request.least_bytes) if request.least_bytes else None
        sizes = (request.profile, memory, request.sms)
        return f"a soft slice of {' and '.join(str(size) for size in sizes if size)}"
    kind = "a whole GPU" if request.needs_whole_gpu else "a slice or GPU"
    if request.count > 1 and not request.named:
        kind = f"{request.count} whole GPUs"
    elif request.profile:
        kind = f"a {request.profile} slice"
    elif request.demand and request.demand.profiles:
        kind = f"a {request.demand.profiles[0]} slice or larger"
    return kind + (f" with {format_size(request.least_bytes)}" if request.least_bytes else "")
