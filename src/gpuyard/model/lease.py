"""Who holds a device, and who waits for one, as seen at one moment."""

from collections.abc import Callable, Collection, Iterable
from hashlib import blake2b
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from gpuyard.model.crowd import Crowd
from gpuyard.model.gpu import Device
from gpuyard.model.units import format_size

_BITS_A_GPU = 8
_Bytes = Annotated[int, Meta(ge=0, lt=2**60)]
Phase = Literal["starting", "ready", "restarting"]


class Terms(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What a lease says of its job. Times are Unix times, and None is unknown or no limit.

    `starter` is the gpuyard that took the lease, and `keeper` the process from which all of the
    job descends. A `detached` job is known by its starter's pid, as its log is, and a `batch` by
    its starter's command too. `working` is its GPU's last known state; while that is False,
    `idle_since` says from when.

    A job that `parks` names its `pids` on the GPU. It `yields` if others may have it parked early,
    and last `woke` to a turn on the device. Parked, it has given its room back but for
    `kept_bytes`, and has `host_bytes` on the host. It is about to take `pinning_bytes` there.

    A job that `lends` lets background jobs use its idle time, except while it `withholds` that. On
    a device of its own, it has asked for `least_bytes`. Beside borrowers, it has lately worked for
    `busy_share` of the time. A `background` job gives way to all others, unless it `stays`, since
    it cannot be parked. While it is parked, it may have `work_waiting`.

    A replica's `project` stands for its workloads file, and its `crowd` for its `max-slowdown`. One
    that `keeps_room` lends that, while it is parked, only within its project and to background
    jobs. One that has a `manager` has a `phase`, and has had so many `restarts`.
    """

    since: float | None = None
    waited_s: float = 0
    ends: float | None = None
    soft: bool = False
    sms: int | None = None
    workload: str | None = None
    replica: int | None = None
    keeper: Annotated[int, Meta(gt=1, lt=2**31)] | None = None
    working: bool | None = None
    idle_since: float | None = None
    starter: Annotated[int, Meta(ge=1, lt=2**31)] | None = None
    detached: bool = False
    state: Literal["running", "parked", "waking"] = "running"
    parks: bool = False
    pids: tuple[int, ...] = ()
    yields: bool = False
    woke: float | None = None
    kept_bytes: _Bytes | None = None
    host_bytes: _Bytes = 0
    pinning_bytes: _Bytes = 0
    lends: bool = False
    withholds: bool = False
    least_bytes: _Bytes = 0
    busy_share: Annotated[float, Meta(ge=0, le=1)] | None = None
    background: bool = False
    stays: bool = False
    work_waiting: bool = False
    project: str | None = None
    crowd: Crowd | None = None
    keeps_room: bool = False
    manager: Literal["up", "systemd"] | None = None
    phase: Phase | None = None
    restarts: int = 0
    batch: bool = False

    @property
    def has_room(self) -> bool:
        """False from when it is parked until it has its lease again."""
        return self.kept_bytes is None

    @property
    def borrows(self) -> bool:
        """Whether it has room that it would give up to any other job."""
        return self.has_room and self.background and not self.stays

    @property
    def is_present(self) -> bool:
        """Whether it has room that others must leave to it."""
        return self.has_room and not self.borrows


class Holder(Terms, frozen=True, kw_only=True):
    """A job that holds a device: all of it, or `memory_bytes` of it beside other jobs.

    `job` is the same for as long as the lease lasts. Every field is None for a holder that has
    not named itself.
    """

    job: str | None = None
    pid: int | None = None
    uid: int | None = None
    user: str | None = None
    command: str | None = None
    memory_bytes: int | None = None

    def __str__(self) -> str:
        if self.pid is None:
            return "a process that has not named itself"
        return f"{self.user} (pid {self.pid}{self.terms_text}) {self.command or ''}".rstrip()

    @property
    def terms_text(self) -> str:
        """`, chat/0, soft slice of 8.0 GiB and 32 SMs`, or nothing for a plain lease."""
        parts = [f"{self.workload}/{self.replica}"] if self.workload else []
        if self.background:
            parts.append(f"in the background with {format_size(self.memory_bytes or 0)}")
        elif self.memory_bytes and self.soft:
            sms = f" and {self.sms} SMs" if self.sms else ""
            parts.append(f"soft slice of {format_size(self.memory_bytes)}{sms}")
        elif self.memory_bytes:
            parts.append(f"{format_size(self.memory_bytes)} reserved")
        if self.state == "parked":
            moved = f" with {format_size(self.host_bytes)} on the host" if self.host_bytes else ""
            parts.append(f"parked{moved}")
        elif self.state == "waking":
            parts.append("waking" if self.has_room else "parked, and waits to wake")
        elif self.stays:
            parts.append("cannot give way")
        elif self.parks and not self.background:
            parts.append("parked when idle")
        parts += ["lends"] * self.lends + ["keeps its room"] * self.keeps_room
        return "".join(f", {part}" for part in parts)

    def is_of(self, uid: int | None, project: str | None) -> bool:
        """Whether it is a replica of that user's workloads file."""
        return project is not None and (self.uid, self.project) == (uid, project)

    def as_if_awake(self) -> "Holder":
        """With its room, and with no way to have it parked."""
        return replace(self, kept_bytes=None, yields=False, parks=False)

    def idle_s(self, now: float) -> float | None:
        """For how long the job has not used its GPU: 0 while it works, None if that is unknown."""
        if self.idle_since is not None:
            return max(0.0, now - self.idle_since)
        return 0.0 if self.working else None

    def as_json(self) -> dict[str, Any]:
        """Its public fields."""
        names = ("pid", "user", "command", "memory_bytes", "since", "sms", "soft", "workload")
        more = ("replica", "state", "host_bytes", "kept_bytes", "background", "lends")
        shown = {name: getattr(self, name) for name in (*names, *more, "phase", "restarts")}
        return shown | {"id": self.job}


class WaitRequest(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What a waiter says of itself. `devices` is the `queue_bits` of those that serve, in hex.

    The last `words` of its command line are the job's; 0 stands for all. A `drain` is no job, but
    a change of partitions that waits for those devices. A keeper waits for the parked job whose pid
    is `waking`, and `up` in the same way `keeps_place` between one replica and the next. A
    `background` job holds up only others of its kind.
    """

    uid: Annotated[int, Meta(ge=0, lt=2**32 - 1)]
    since: float | None = None
    wants: str | None = None
    over_quota: bool = False
    drain: bool = False
    devices: Annotated[str, Meta(pattern=r"\A[0-9a-f]+\Z")] = "0"
    words: int = 0
    waking: Annotated[int, Meta(ge=1, lt=2**31)] | None = None
    keeps_place: bool = False
    background: bool = False


class Waiter(WaitRequest, frozen=True, kw_only=True):
    """A place in the queue."""

    ticket: int
    pid: int
    user: str
    command: str | None = None
    stopped: bool = False

    def __str__(self) -> str:
        who = f"{self.user} (pid {self.waking or self.pid})"
        return f"a drain by {who}" if self.drain else who

    @property
    def stuck(self) -> bool:
        """Whether no job's end would do: its devices are unhealthy, or are yet to be made."""
        return self.devices == "0" and not (self.over_quota or self.background)

    def waits_for(self, device: Device) -> bool:
        """Whether `device` would serve it."""
        return bool(int(self.devices, 16) & queue_bits([device]))


class Leases(Struct, frozen=True):
    """Every lease of a node, by `lease_keys`, and its queue.

    Parked jobs that wake come first, then drains, then the rest by arrival, and last
    those in the background.
    """

    held: dict[str, tuple[Holder, ...]] = {}
    queue: tuple[Waiter, ...] = ()

    @property
    def all_holders(self) -> list[Holder]:
        """Each once, also those on devices that we cannot see."""
        return list(dict.fromkeys(holder for held in self.held.values() for holder in held))

    def with_parked(self, jobs: Collection[Holder]) -> "Leases":
        """As if these had been parked, and kept nothing."""
        return self.mapped(lambda one: replace(one, kept_bytes=0) if one in jobs else one)

    def as_seen_by(self, uid: int, terms: Terms) -> "Leases":
        """For a new job, to which the room that others' replicas keep is not free."""

        def seen(one: Holder) -> Holder:
            shares = one.soft and one.is_of(uid, terms.project)  # as their plan has it
            return one.as_if_awake() if one.keeps_room and not shares else one

        return self if terms.background else self.mapped(seen)

    def mapped(self, change: Callable[[Holder], Holder]) -> "Leases":
        """With each holder changed."""
        return replace(self, held={key: tuple(map(change, all)) for key, all in self.held.items()})

    def holders(self, device: Device) -> tuple[Holder, ...]:
        """Who holds `device`, or any slice of it."""
        found = (holder for key in lease_keys(device) for holder in self.held.get(key, ()))
        return tuple(dict.fromkeys(found))

    def jobs(self, devices: Iterable[Device]) -> dict[Holder, list[Device]]:
        """Each holder once, with those of `devices` that it holds."""
        jobs: dict[Holder, list[Device]] = {}
        for device in devices:
            for holder in self.holders(device):
                jobs.setdefault(holder, []).append(device)
        return jobs

    def queue_json(self) -> list[dict[str, Any]]:
        """The public fields of each waiter."""
        names = ("user", "command", "since", "wants", "drain", "stopped", "stuck", "background")
        over = {waiter.ticket for waiter in over_quota(self.queue)}
        return [
            {name: getattr(waiter, name) for name in names}
            | {"pid": waiter.waking or waiter.pid, "waking": bool(waiter.waking)}
            | {"position": position, "over_quota": waiter.ticket in over}
            for position, waiter in enumerate(self.queue, 1)
        ]

    def ahead(self, ticket: int | None) -> list[Waiter]:
        """Who came before `ticket`; without one, all did. One that is stopped holds nobody up."""
        earlier = (w for w in self.queue if ticket is None or w.waking or w.ticket < ticket)
        return [waiter for waiter in earlier if not (waiter.stopped or waiter.background)]


def over_quota(queue: Iterable[Waiter]) -> list[Waiter]:
    """One that says so may only be asleep behind a like job of its user, which no longer is."""
    within, over = set(), []
    for waiter in queue:
        if not waiter.over_quota:
            within.add((waiter.uid, waiter.wants))
        elif (waiter.uid, waiter.wants) not in within:
            over.append(waiter)
    return over


def gpu_share(device: Device, memory_bytes: int | None = None, sms: int | None = None) -> float:
    """How much of a GPU a lease counts as: a slice by its compute slices, caps by the larger."""
    share = 1.0
    if device.compute:
        most = max((profile.slices for profile in device.gpu.profiles), default=7)
        share = device.compute.profile.slices / most
    if memory_bytes and device.memory_bytes:
        by_sms = sms / device.sm_count if sms and device.sm_count else 0
        share *= min(1, max(memory_bytes / device.memory_bytes, by_sms))
    return share


def lease_keys(device: Device) -> tuple[str, ...]:
    """The names to hold for `device`: its own, and those of the slices inside it."""
    gpu = blake2b((device.gpu.uuid or str(device.gpu.index)).encode(), digest_size=6).hexdigest()
    slices = tuple(
        f"{gpu}.{instance.gi}.{compute.ci}"
        for instance in ([device.instance] if device.instance else device.gpu.instances)
        for compute in ([device.compute] if device.compute else instance.computes)
    )
    return slices if device.instance else (gpu, *slices)


def queue_bits(devices: Iterable[Device]) -> int:
    """A bit for each device. The minor number is the same in every cgroup."""
    bits = 0
    for device in devices:
        gpu = device.gpu.index if device.gpu.minor is None else device.gpu.minor
        part = 1 + (device.compute.index or 0) % 7 if device.compute else 0
        bits |= 1 << (gpu * _BITS_A_GPU + part)
    return bits
