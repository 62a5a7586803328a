"""Advisory leases on devices, across users, without root or a shared folder.

They are socket names (see `socket_names`). Under `gpuyard/1/NODE/`:

    KEY                           the device is taken
    KEY/UID/PID/BYTES/JOB_STAMP   who holds it; BYTES above 0 reserves a share without KEY
    job/JOB                       listens while the lease lasts
    room/JOB                      listens while a job that may be parked is not
    page/JOB                      listens while a job lends, and hands out its page
    queue/TICKET/PID              a waiter; it listens while it wants the same

A job that may be parked, or lends, holds KEY only while it takes its room, as a share does.
Of a job's stamps the latest counts, and the note JOB_STAMP has its `Terms`. A waiter's note, under
its ticket and pid, has its `WaitRequest`. Jobs outlast an upgrade, so these forms must stay.
"""

import os
import re
import socket
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from msgspec.structs import asdict, replace

from gpuyard.host.host import Host
from gpuyard.host.processes import one_line, shown_command, user_name
from gpuyard.host.socket_names import Notes, bind, bind_noted, bound_names, close, listen
from gpuyard.model.errors import GpuyardError
from gpuyard.model.gpu import Device
from gpuyard.model.lease import Holder, Leases, Terms, Waiter, WaitRequest, lease_keys, queue_bits

_HELD = re.compile(
    r"([0-9a-f.]+)(?:/([0-9]{1,9}|[0-3][0-9]{9})/([0-9]{1,9})/([0-9]+)/(([0-9a-f]+)_[0-9a-f]+))?"
)
_WAITING = re.compile(r"queue/([0-9a-f]+)/([0-9]{1,9})")
_MAX_COMMAND = 100
_UNNAMED_S = 1.0  # how long a key may stay bound without a name: a share being counted


class Leased(GpuyardError):
    """A device is held by someone else."""

    def __init__(self, device: Device, holders: Iterable[Holder]) -> None:
        self.device = device
        named = "; ".join(map(str, holders)) or Holder()
        super().__init__(f"device {device.label} is leased to {named}")


class Lease:
    """Devices held until `release`, the end of a `with` block, or this process and its forks."""

    def __init__(self, host: Host, terms: Terms, memory_bytes: int = 0) -> None:
        self.job = os.urandom(4).hex()
        self.terms = replace(terms, since=round(time.time(), 3), starter=os.getpid())
        self.uid = os.getuid()
        self.listeners = listen(host, f"job/{self.job}")
        self._host, self._memory_bytes = host, memory_bytes
        self._keys: list[str] = []
        self._locks: list[socket.socket] = []
        self._names: list[socket.socket] = []

    @property
    def sockets(self) -> list[socket.socket]:
        """What a fork must keep open to hold it."""
        return [*self._names, *self._locks, *self.listeners]

    def name(self, uid: int, pid: int) -> None:
        """Say whose job the devices are held for, and on what `terms`."""
        self.uid = uid
        nonce = f"{self.job}_{time.monotonic_ns() // 1000:013x}"
        names = (f"{key}/{uid}/{pid}/{self._memory_bytes}/{nonce}" for key in self._keys)
        old, self._names = self._names, bind_noted(self._host, nonce, self.terms, names)
        close(old)

    def resume(self, device: Device, admits: Callable[[list[Holder]], bool], pid: int) -> None:
        """Take a parked job's room again. No other can join while `admits` judges those there."""
        with Lease(self._host, Terms()) as lock:
            lock._lock(device)
            there = read_leases(self._host, with_queue=False).holders(device)
            if not admits(others := [one for one in there if one.job != self.job]):
                raise Leased(device, others)
            self.terms = replace(self.terms, state="waking", kept_bytes=None)
            self.name(self.uid, pid)

    def release(self) -> None:
        """Let go, in this process."""
        close(self._names)
        close(self._locks)
        close(self.listeners)  # last, so that those who wake find the devices free

    def __enter__(self) -> "Lease":
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def _lock(self, device: Device) -> None:
        deadline = time.monotonic() + _UNNAMED_S
        for key in lease_keys(device):
            if key in self._keys:
                continue
            while (lock := bind(self._host, key)) is None:
                holders = read_leases(self._host, with_queue=False).holders(device)
                owners = [holder for holder in holders if _has_all_of_it(holder)]
                if owners or time.monotonic() > deadline:
                    raise Leased(device, owners)
                time.sleep(0.01)
            self._locks.append(lock)
            self._keys.append(key)


def take(
    host: Host,
    devices: Iterable[Device],
    terms: Terms | None = None,
    uid: int | None = None,
    beside_parked: bool = False,
) -> Lease:
    """Lease all of `devices` or none. A GPU or GPU instance stands for every slice in it."""
    lease = Lease(host, terms or Terms())
    devices = sorted(devices, key=lease_keys)  # one order, so two takers cannot foil each other
    try:
        for device in devices:
            lease._lock(device)
        held = read_leases(host, with_queue=False)
        for device in devices:
            there = _without_key(held, device)
            if others := [holder for holder in there if holder.is_present or not beside_parked]:
                raise Leased(device, others)
        lease.name(os.getuid() if uid is None else uid, os.getpid())
    except BaseException:
        lease.release()
        raise
    if lease.terms.parks or lease.terms.lends:
        close(lease._locks)
    return lease


def reserve(
    host: Host,
    device: Device,
    memory_bytes: int,
    admits: Callable[[list[Holder]], bool],
    terms: Terms | None = None,
    uid: int | None = None,
) -> Lease:
    """Reserve memory beside other jobs. No other can join while `admits` judges those there."""
    lease = Lease(host, terms or Terms(), memory_bytes)
    try:
        lease._lock(device)
        shares = _without_key(read_leases(host, with_queue=False), device)
        if not admits(shares):
            raise Leased(device, shares)
        lease.name(os.getuid() if uid is None else uid, os.getpid())
    except BaseException:
        lease.release()
        raise
    close(lease._locks)
    return lease


class Ticket:
    """A place in the node's queue. A lower `number` comes first, and a drain's begins at 0."""

    def __init__(self, host: Host, request: WaitRequest) -> None:
        self.number = 0 if request.drain else time.monotonic_ns()
        self.request = replace(request, since=round(time.time(), 6))
        self._host = host
        self._names: list[socket.socket] = []

    def leave(self) -> None:
        """Give the place up."""
        close(self._names)

    def want(self, devices: Iterable[Device], wants: str, over_quota: bool = False) -> None:
        """Ask later arrivals to leave these devices alone. `wants` says what for, in words."""
        bits = f"{queue_bits(devices):x}"
        request = replace(self.request, devices=bits, wants=wants, over_quota=over_quota)
        if request != self.request:
            # A new name wakes those behind. It is there before the old one goes, or they would
            # slip past; and one nanosecond later is the same place.
            self.number, self.request, old = self.number + 1, request, self._names
            self._names = bind_noted(self._host, f"{self.number:x}{os.getpid():x}", request)
            self._names += listen(self._host, f"queue/{self.number:x}/{os.getpid()}")
            close(old)


@contextmanager
def ticket(host: Host, request: WaitRequest) -> Iterator[Ticket]:
    """A place in the queue, given up when the block ends."""
    place = Ticket(host, request)
    try:
        yield place
    finally:
        place.leave()


def address_of(one: Holder | Waiter) -> str:
    """The name that listens for as long as it is in the way as it is now."""
    if isinstance(one, Waiter):
        return f"queue/{one.ticket:x}/{one.pid}"
    return f"room/{one.job}" if one.parks and one.has_room else keeper_address(one)


def keeper_address(holder: Holder) -> str:
    """The name that listens for as long as its lease lasts."""
    return f"job/{holder.job}"


def read_leases(host: Host, with_queue: bool = True) -> Leases:
    """Every lease and waiter of the node now."""
    names = sorted(bound_names(host))
    notes = Notes(names)
    held: dict[str, dict[str, None]] = {}
    latest: dict[str, tuple[re.Match[str], Terms | None]] = {}
    queue: dict[tuple[int, float | None], Waiter] = {}
    for name in names:
        if match := _HELD.fullmatch(name):
            jobs = held.setdefault(match[1], {})
            if job := match[6]:
                jobs[job], terms = None, notes.read(match[5], Terms)
                if job not in latest or (terms and _is_later(match, *latest[job])):
                    latest[job] = (match, terms)
        elif with_queue and (match := _WAITING.match(name)) and (waiter := _waiter(match, notes)):
            queue[waiter.pid, waiter.since] = waiter
    holders = {job: _holder(match, terms or Terms()) for job, (match, terms) in latest.items()}
    commands = {holder.pid: holder.command for holder in holders.values()}
    for place, waiter in queue.items():
        if waiter.waking:
            queue[place] = replace(waiter, command=commands.get(waiter.waking))
    return Leases(
        {key: tuple(holders[job] for job in jobs) or (Holder(),) for key, jobs in held.items()},
        tuple(sorted(queue.values(), key=lambda w: (not w.waking, w.background, w.ticket))),
    )


def read_named_leases(host: Host) -> Leases:
    """The same, once a job that is just taking a device has said how much of it."""
    deadline = time.monotonic() + _UNNAMED_S
    while Holder() in (held := read_leases(host)).all_holders and time.monotonic() < deadline:
        time.sleep(0.01)
    return held


def is_stopped(pid: int) -> bool:
    """As by Ctrl-Z."""
    return _process_file(pid, "stat").rpartition(") ")[2].startswith(("T", "t"))


def _is_later(name: re.Match[str], other: re.Match[str], others_terms: Terms | None) -> bool:
    return others_terms is None or name[5] > other[5]


def _without_key(held: Leases, device: Device) -> list[Holder]:
    return [one for one in held.holders(device) if one.memory_bytes or one.parks or one.lends]


def _has_all_of_it(holder: Holder) -> bool:
    return bool(holder.pid and holder.has_room and not (holder.memory_bytes or holder.lends))


def _holder(name: re.Match[str], terms: Terms) -> Holder:
    uid, pid, memory_bytes = map(int, name.group(2, 3, 4))
    if terms.batch:
        pid = terms.starter or pid
    return Holder(
        **asdict(replace(terms, workload=one_line(terms.workload or ""))),
        job=name[6],
        pid=terms.starter if terms.detached else pid,
        uid=uid,
        user=user_name(uid),
        command=shown_command(_process_file(pid, "cmdline"), _MAX_COMMAND),
        memory_bytes=memory_bytes or None,
    )


def _waiter(name: re.Match[str], notes: Notes) -> Waiter | None:
    """None for one that is just going."""
    pid = int(name[2])
    if (request := notes.read(f"{name[1]}{pid:x}", WaitRequest)) is None:
        return None
    words = _process_file(pid, "cmdline").removesuffix("\0").split("\0")
    return Waiter(
        **asdict(replace(request, wants=one_line(request.wants or ""))),
        ticket=int(name[1], 16),
        pid=pid,
        user=user_name(request.uid),
        command=shown_command("\0".join(words[-request.words :]), _MAX_COMMAND),
        stopped=is_stopped(pid),
    )


def _process_file(pid: int, name: str) -> str:
    """Leases are held by real processes, on a simulated node too."""
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.read().decode(errors="replace")
    except OSError:
        return ""
