"""`run --create`: carving a slice in turn, and whether room for it can come.

The MIG modules are imported late, since every other job would start slower for them.
"""

import os
from collections.abc import Sequence

from msgspec.structs import replace

from gpuyard.driver.node import Node
from gpuyard.host.leases import Lease
from gpuyard.model.errors import BadInput, GpuyardError
from gpuyard.model.gpu import Device, Gpu, unmade_slice
from gpuyard.model.lease import Leases, Terms
from gpuyard.model.tell import Tell
from gpuyard.model.visible import VISIBLE, allowed_devices
from gpuyard.run.choice import Turn
from gpuyard.run.fairness.busy import Blocker, Busy
from gpuyard.run.fairness.quota import Quota
from gpuyard.run.request import Carved, Grant


def carve_in_turn(
    node: Node, request: Carved, terms: Terms, held: Leases, turn: Turn, tell: Tell
) -> tuple[Grant, Lease]:
    """A new slice, leased. Raises Busy."""
    from gpuyard.mig.apply.carve import carve
    from gpuyard.mig.plan.solve import NoRoom

    every = node.gpus()
    gpus, profile = _room_and_profile(every, request)
    # While MIG is on, a GPU's own place in the queue stands for its free room.
    rooms = [Device(gpu) for gpu in gpus if gpu.mig_enabled]
    ahead = [(room.gpu.index, w) for room in rooms for w in turn.ahead if w.waits_for(room)]
    drains = {index: waiter for index, waiter in ahead if waiter.drain}
    blockers: list[Blocker] = []
    for room in rooms:
        blockers += turn.last_ahead_for(room) or [*held.holders(room), None]
    if drains and len(drains) == len(rooms):
        cause = f"the room is kept clear for a change of partitions: {drains.popitem()[1]}."
        raise Busy(cause, rooms, blockers)
    try:
        if turn.quota is not None:
            quota = Quota(held, every, turn.uid, turn.quota)
            quota.require([to_be_carved(gpus, request)], turn.before_it_for_quota())
        if any(not waiter.drain for _, waiter in ahead):
            raise NoRoom("an earlier job waits for room.")
        among = [gpu.index for gpu in gpus if gpu.index not in drains]
        device, lease = carve(
            node, memory_bytes=request.least_bytes, profile=profile, among=among, tell=tell
        )
    except NoRoom as error:
        if not drains:  # else the layout is about to change
            _require_room_to_come(node, request)
        raise Busy(str(error), rooms, blockers) from None
    lease.terms = replace(terms, since=lease.terms.since, starter=os.getpid())
    lease.name(turn.uid, os.getpid())
    return Grant((device,), carved=True), lease


def remove_carved(node: Node, tell: Tell) -> None:
    """After the job, whose exit code must come through however this goes."""
    from gpuyard.mig.apply.carve import remove_temporary

    try:
        remove_temporary(node, tell)
    except GpuyardError as error:
        tell(f"warning: the slice stays until the next change: {error}")


def to_be_carved(gpus: Sequence[Gpu], request: Carved) -> Grant:
    """The slice that --create would make."""
    from gpuyard.mig.apply.carve import choose_slice
    from gpuyard.mig.config.config_goal import compute_profiles

    among, profile = _room_and_profile(gpus, request)
    gpu, part = choose_slice(among, memory_bytes=request.least_bytes, profile=profile)
    offered = compute_profiles(gpu, part.profile)[0]
    kind = next(one for one in offered if one.slices == part.computes[0].slices)
    return Grant((unmade_slice(gpu, part.profile, kind, part.start),))


def _room_and_profile(gpus: Sequence[Gpu], request: Carved) -> tuple[list[Gpu], str | None]:
    if request.demand and not request.demand.profiles:
        raise BadInput("the job needs a whole GPU, so there is no slice to create. Drop --create.")
    if VISIBLE in os.environ:
        allowed = {device.gpu.index for device in allowed_devices(gpus, os.environ)}
        gpus = [gpu for gpu in gpus if gpu.index in allowed]
    return list(gpus), request.demand.profiles[0] if request.demand else request.profile


def _require_room_to_come(node: Node, request: Carved) -> None:
    """Only the slices of other `--create` jobs go by themselves."""
    from gpuyard.mig.plan.solve import NoRoom
    from gpuyard.mig.state.temporary import read_temporary, spot_of

    spots = read_temporary(node.host)
    lasting = [
        replace(gpu, instances=tuple(i for i in gpu.instances if spot_of(gpu, i) not in spots))
        for gpu in node.gpus()
    ]
    try:
        to_be_carved(lasting, request)
    except NoRoom as error:
        raise GpuyardError(
            f"{error}\nThe instances in the way stay when their jobs end, so waiting would not "
            "help. Drop --create to use one of them, or free room with `gpuyard mig destroy`."
        ) from None
