"""Who holds a device, and who waits for one, as seen at one moment."""

from hashlib import blake2b

from msgspec import Struct

from gpuyard.model.gpu import Device
from gpuyard.model.units import format_size


class Holder(Struct, frozen=True, kw_only=True):
    """A job that holds a device: all of it, or `memory_bytes` of it beside other jobs.

    Every field is None for a holder that has not named itself.
    """

    pid: int | None = None
    user: str | None = None
    command: str | None = None
    memory_bytes: int | None = None

    def __str__(self) -> str:
        if self.pid is None:
            return "a process that has not named itself"
        share = f", {format_size(self.memory_bytes)} reserved" if self.memory_bytes else ""
        return f"{self.user} (pid {self.pid}{share}) {self.command or ''}".rstrip()


class Waiter(Struct, frozen=True):
    """A place in the queue. `wanted` has the `queue_bit` of each device that would serve."""

    ticket: int
    wanted: int


class Leases(Struct, frozen=True):
    """Every lease of a node, by `lease_keys`, and its queue."""

    held: dict[str, tuple[Holder, ...]] = {}
    queue: tuple[Waiter, ...] = ()

    def holders(self, device: Device) -> tuple[Holder, ...]:
        """Who holds `device`, or any slice of it."""
        found = (holder for key in lease_keys(device) for holder in self.held.get(key, ()))
        return tuple(dict.fromkeys(found))

    def promised(self, device: Device, ticket: int | None) -> bool:
        """Whether someone ahead of `ticket` waits for `device`. Without a ticket, all are ahead."""
        return any(
            waiter.wanted & queue_bit(device) and (ticket is None or waiter.ticket < ticket)
            for waiter in self.queue
        )


def lease_keys(device: Device) -> tuple[str, ...]:
    """The names to hold for `device`: its own, and those of the slices inside it."""
    gpu = blake2b((device.gpu.uuid or str(device.gpu.index)).encode(), digest_size=6).hexdigest()
    slices = tuple(
        f"{gpu}.{instance.gi}.{compute.ci}"
        for instance in ([device.instance] if device.instance else device.gpu.instances)
        for compute in ([device.compute] if device.compute else instance.computes)
    )
    return slices if device.instance else (gpu, *slices)


def queue_bit(device: Device) -> int:
    """A bit for each device of up to 20 GPUs. The minor number is the same in every cgroup."""
    gpu = device.gpu.index if device.gpu.minor is None else device.gpu.minor
    part = 1 + (device.compute.index or 0) % 7 if device.compute else 0
    return 1 << (gpu % 20 * 8 + part)
