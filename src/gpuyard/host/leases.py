"""Advisory leases on devices, across users, without root or a shared folder.

They are socket names (see `socket_names`). Under `gpuyard/1/NODE/`:

    KEY                         the device is taken
    KEY/UID/PID/BYTES/NONCE     who holds it; BYTES above 0 reserves a share without KEY
    queue/TICKET/PID/WANTED     a waiter

A holder's NONCE is JOB_STAMP, where the latest stamp of a job counts, and its note has its `Terms`.
A waiter's note, under its ticket and pid, has its `Wish`. The first release wrote no notes.
"""

import os
import re
import socket
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from msgspec.structs import asdict, replace

from gpuyard.host.host import Host
from gpuyard.host.processes import one_line, shown_command, user_name
from gpuyard.host.socket_names import Notes, bind, bind_noted, bound_names, close
from gpuyard.model.errors import GpuyardError
from gpuyard.model.gpu import Device
from gpuyard.model.lease import Holder, Leases, Terms, Waiter, Wish, folded, lease_keys, queue_bits

_HELD = re.compile(r"([0-9a-f.]+)(?:/([0-9]{1,9}|[0-3][0-9]{9})/([0-9]{1,9})/([0-9]+)/(\w+))?")
_WAITING = re.compile(r"queue/([0-9a-f]+)/([0-9]{1,9})/([0-9a-f]+)")
_MAX_COMMAND = 100
_UNNAMED_S = 1.0  # how long a key may stay bound without a name: a share being counted


class Leased(GpuyardError):
    """A device is held by someone else."""

    def __init__(self, device: Device, holders: Iterable[Holder]) -> None:
        self.device = device
        self.holders = tuple(holders) or (Holder(),)
        super().__init__(f"device {device.label} is leased to {'; '.join(map(str, self.holders))}")


class Lease:
    """Devices held until `release`, the end of a `with` block, or this process and its forks.

    What is entered in `beside` is held for as long.
    """

    def __init__(self, host: Host, terms: Terms, memory_bytes: int = 0) -> None:
        self.job = os.urandom(4).hex()
        self.terms = replace(terms, since=round(time.time(), 3), starter=os.getpid())
        self.uid = os.getuid()
        self.beside = ExitStack()
        self._host, self._memory_bytes = host, memory_bytes
        self._keys: list[str] = []
        self._locks: list[socket.socket] = []
        self._names: list[socket.socket] = []

    def name(self, uid: int, pid: int) -> None:
        """Say whose job the devices are held for, and on what `terms`."""
        self.uid = uid
        nonce = f"{self.job}_{time.monotonic_ns() // 1000:013x}"
        names = (f"{key}/{uid}/{pid}/{self._memory_bytes}/{nonce}" for key in self._keys)
        old, self._names = self._names, bind_noted(self._host, nonce, self.terms, names)
        close(old)

    def release(self) -> None:
        """Let go, in this process."""
        close(self._names)
        close(self._locks)
        self.beside.close()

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
                holders = read_leases(self._host).holders(device)
                owners = [holder for holder in holders if holder.pid and not holder.memory_bytes]
                if owners or time.monotonic() > deadline:
                    raise Leased(device, owners)
                time.sleep(0.01)
            self._locks.append(lock)
            self._keys.append(key)


def take(
    host: Host, devices: Iterable[Device], terms: Terms | None = None, uid: int | None = None
) -> Lease:
    """Lease all of `devices` or none. A GPU or GPU instance stands for every slice in it."""
    lease = Lease(host, terms or Terms())
    devices = sorted(devices, key=lease_keys)  # one order, so two takers cannot foil each other
    try:
        for device in devices:
            lease._lock(device)
        held = read_leases(host)
        for device in devices:
            if shares := _shares(held, device):
                raise Leased(device, shares)
        lease.name(os.getuid() if uid is None else uid, os.getpid())
    except BaseException:
        lease.release()
        raise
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
        shares = _shares(read_leases(host), device)
        if not admits(shares):
            raise Leased(device, shares)
        lease.name(os.getuid() if uid is None else uid, os.getpid())
    finally:
        close(lease._locks)
    return lease


class Ticket:
    """A place in the node's queue. A lower `number` comes first, and a drain's is 0."""

    def __init__(self, host: Host, uid: int | None = None, drain: bool = False) -> None:
        self.number = 0 if drain else time.monotonic_ns()
        self._host = host
        uid = os.getuid() if uid is None else uid
        self._wish = Wish(uid=uid, since=round(time.time(), 3), drain=drain)
        self._name = ""
        self._bound: list[socket.socket] = []
        self._note: list[socket.socket] = []

    def want(
        self, devices: Iterable[Device], wants: str | None = None, over_quota: bool = False
    ) -> None:
        """Ask later arrivals to leave these devices alone. `wants` says what for, in words."""
        bits = queue_bits(devices)
        wish = replace(self._wish, devices=f"{bits:x}", wants=wants, over_quota=over_quota)
        if wish != self._wish:
            name = f"queue/{self.number:x}/{os.getpid()}/{folded(bits):x}"
            # The name stays bound throughout, or a later arrival could slip past.
            if name != self._name:
                bound = bind(self._host, name)
                close(self._bound)
                self._bound = [bound] if bound else []
            close(self._note)
            self._note = bind_noted(self._host, f"{self.number:x}{os.getpid():x}", wish)
            self._name, self._wish = name, wish


@contextmanager
def ticket(host: Host, uid: int | None = None, drain: bool = False) -> Iterator[Ticket]:
    """A place in the queue, given up when the block ends."""
    place = Ticket(host, uid, drain)
    try:
        yield place
    finally:
        close(place._bound)
        close(place._note)


def read_leases(host: Host) -> Leases:
    """Every lease and waiter of the node now. A waiter stopped by Ctrl-Z holds nobody up."""
    names = sorted(bound_names(host))
    notes = Notes(names)
    held: dict[str, dict[str, None]] = {}
    latest: dict[str, tuple[tuple[bool, str], re.Match[str], Terms]] = {}
    queue: dict[tuple[str, str], Waiter] = {}
    for name in names:
        if match := _HELD.fullmatch(name):
            jobs = held.setdefault(match[1], {})
            if nonce := match[5]:
                # The first release gave one job several nonces, and its pid is all that is common.
                job = nonce.partition("_")[0] if "_" in nonce else match[3]
                terms = notes.read(nonce, Terms)
                jobs[job] = None
                age = (terms is not None, nonce)
                if job not in latest or age > latest[job][0]:
                    latest[job] = (age, match, terms or Terms())
        elif (match := _WAITING.fullmatch(name)) and not _stopped(int(match[2])):
            queue[match[1], match[2]] = _waiter(match, notes)
    holders = {job: _holder(job, match, terms) for job, (_, match, terms) in latest.items()}
    return Leases(
        {key: tuple(holders[job] for job in jobs) or (Holder(),) for key, jobs in held.items()},
        tuple(sorted(queue.values(), key=lambda waiter: waiter.ticket)),
    )


def _shares(held: Leases, device: Device) -> list[Holder]:
    return [holder for holder in held.holders(device) if holder.memory_bytes]


def _holder(job: str, name: re.Match[str], terms: Terms) -> Holder:
    uid, pid, memory_bytes = map(int, name.group(2, 3, 4))
    return Holder(
        **asdict(replace(terms, workload=one_line(terms.workload or ""))),
        job=job,
        pid=pid,
        uid=uid,
        user=user_name(uid),
        command=_command(pid),
        memory_bytes=memory_bytes or None,
    )


def _waiter(name: re.Match[str], notes: Notes) -> Waiter:
    pid = int(name[2])
    wish = notes.read(f"{name[1]}{pid:x}", Wish) or Wish()
    return Waiter(
        **asdict(replace(wish, wants=one_line(wish.wants or ""))),
        ticket=int(name[1], 16),
        wanted=int(name[3], 16),
        pid=pid,
        user=None if wish.uid is None else user_name(wish.uid),
        command=_command(pid),
    )


def _command(pid: int) -> str | None:
    return shown_command(_process_file(pid, "cmdline"), _MAX_COMMAND)


def _stopped(pid: int) -> bool:
    return _process_file(pid, "stat").rpartition(") ")[2].startswith("T")


def _process_file(pid: int, name: str) -> str:
    """Leases are held by real processes, on a simulated node too."""
    try:
        return Path(f"/proc/{pid}/{name}").read_text(errors="replace")
    except OSError:
        return ""
