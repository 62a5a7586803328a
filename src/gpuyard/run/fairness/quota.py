"""How many GPUs one user's jobs count as, and whether another is within the quota."""

from collections.abc import Sequence

from gpuyard.model.caps import Caps
from gpuyard.model.errors import BadInput, GpuyardError
from gpuyard.model.gpu import Device, Gpu, usable_devices
from gpuyard.model.lease import Leases, Waiter, gpu_share
from gpuyard.run.fairness.busy import Busy
from gpuyard.run.request import Grant

_ROUNDING = 1e-6


class Quota:
    """One user's `limit` in GPUs, if there is one, beside their `jobs` now."""

    def __init__(self, leases: Leases, gpus: Sequence[Gpu], uid: int, limit: float | None) -> None:
        held = {
            key: tuple(one for one in all if one.is_present or one.keeps_room)
            for key, all in leases.held.items()
        }
        leases = Leases(held)  # a job that has given its room back counts again when it wakes
        self._leases, self._uid, self._limit = leases, uid, limit
        self.jobs = [holder for holder in leases.all_holders if holder.uid == uid]
        devices = usable_devices(gpus)
        # A lease on a GPU that we cannot see, as from inside a cgroup, counts as a whole one.
        unseen = len(set(self.jobs) - leases.jobs(devices).keys())
        self._held = unseen + sum(_reach(device, self._parts_on(device)) for device in devices)

    def added_by(self, offer: Grant) -> float:
        """How much more they would hold. A whole device comes only once it is free."""
        return self.added_on(offer.device, [offer.caps])

    def added_on(self, device: Device, parts: Sequence[Caps | None]) -> float:
        """The same, for several jobs on one device."""
        own = self._parts_on(device) if all(parts) else []
        return _reach(device, [*own, *parts]) - _reach(device, own)

    def require_room_for(self, more: float, what: str) -> None:
        """Refuse `more` GPUs at once, for jobs that do not wait."""
        if self._limit is not None and self._held + more > self._limit + _ROUNDING:
            raise GpuyardError(
                f"{what} count as {more:.3g} GPUs, and you hold {self._held:.3g} of your quota of "
                f"{self._limit:g}.\nNothing was changed. Ask for fewer, or ask the admin."
            )

    def allows(self, *offers: Grant) -> bool:
        """Whether they may take these now."""
        more = sum(map(self.added_by, offers))
        return self._limit is None or self._held + more <= self._limit + _ROUNDING

    def require(self, offers: Sequence[Grant], earlier: Sequence[Waiter] = ()) -> None:
        """Refuse what would pass the quota, or pass those who are `earlier` in line for it."""
        if self._limit is None:
            return
        uncapped = any(offer.caps and not offer.caps.sms for offer in offers)
        why = "\nWithout --soft and --sms, a job can take every SM of its GPU." if uncapped else ""
        why += "\nA job that can give way to others needs no quota: see --background."
        if (alone := sum(_reach(o.device, [o.caps]) for o in offers)) > self._limit + _ROUNDING:
            raise BadInput(
                f"the job counts as {alone:.3g} GPUs, and the policy's quota for you is "
                f"{self._limit:g}. Ask for less, or ask the admin.{why}"
            )
        if not self.allows(*offers):
            cause = (
                f"you hold {self._held:.3g} of your quota of {self._limit:g} GPUs, and the job "
                f"needs {sum(map(self.added_by, offers)):.3g} more. `gpuyard queue` lists your "
                f"jobs.{why}"
            )
            raise Busy(cause, blockers=earlier[-1:] or self.jobs, over_quota=True)
        if earlier:
            cause = f"your earlier job (pid {earlier[0].pid}) is first in line for your quota."
            raise Busy(cause, blockers=earlier[-1:], over_quota=True)

    def _parts_on(self, device: Device) -> list[Caps | None]:
        own = (holder for holder in self._leases.holders(device) if holder.uid == self._uid)
        return [Caps(one.memory_bytes, one.sms) if one.memory_bytes else None for one in own]


def _reach(device: Device, parts: Sequence[Caps | None]) -> float:
    """How much of a GPU one user's jobs can take of `device`. None is a job that has all of it.

    A job with no cap on its SMs can keep all of them busy, however little memory it has.
    """
    capped = [caps for caps in parts if caps and caps.sms]
    if not capped or len(capped) < len(parts):
        return gpu_share(device) if parts else 0
    memory_bytes = sum(caps.memory_bytes for caps in capped)
    return gpu_share(device, memory_bytes, sum(caps.sms or 0 for caps in capped))
