"""Getting a job its devices: at once, or by waiting in turn, and within its user's quota."""

import math
import os
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from gpuyard.driver.node import Node
from gpuyard.driver.topology import read_topology
from gpuyard.host import leases
from gpuyard.host.marker import change_under_way
from gpuyard.host.socket_names import bound_names, in_turn
from gpuyard.mig.state.withheld import WHY, withheld_gpus
from gpuyard.model.device_name import find_devices
from gpuyard.model.errors import BadInput, GpuyardError
from gpuyard.model.gpu import Device, Gpu, usable_devices
from gpuyard.model.layout import name_gpus
from gpuyard.model.lease import Holder, Leases, Terms
from gpuyard.model.tell import Tell
from gpuyard.model.units import format_duration
from gpuyard.model.visible import VISIBLE, allowed_devices
from gpuyard.run.choice import (
    NotInLayout,
    Request,
    best_connected,
    obstacle,
    serving,
    some_layout_serves,
)
from gpuyard.run.company import Company, best_shared
from gpuyard.run.create import require_room_to_come, slice_to_create, to_be_carved
from gpuyard.run.fairness.queue import strays_on
from gpuyard.run.fairness.turns import (
    Busy,
    OverQuota,
    added_gpus,
    check_quota,
    only_parents,
    own_parents,
    past_parents,
    quota_left,
    without_processes,
)
from gpuyard.run.soft.daemon import Daemon

TO_QUEUE = "\nAdd --wait to queue for it."
_POLL_S = 0.1  # for leases, which are cheap to look at
_DRIVER_POLL_S = 2.0  # for processes that hold none
_CHANGE_WAIT_S = 30.0
_MOST_NAMED = 8


class Grant(NamedTuple):
    """The devices of one process, and the lease on them."""

    devices: tuple[Device, ...]
    lease: leases.Lease


@dataclass(frozen=True)
class Claim:
    """A request, by whom, and for how long it may wait. `quota` is in GPUs."""

    request: Request
    uid: int = field(default_factory=os.getuid)
    wait_s: float = 0
    quota: float | None = None
    terms: Terms = field(default_factory=Terms)


def candidates(gpus: Sequence[Gpu], request: Request) -> list[Device]:
    """What would serve the job, among the devices that it is allowed."""
    allowed = allowed_devices(gpus, os.environ)
    if request.named is None:
        limited = len(allowed) < len(usable_devices(gpus))
        scope = f"the inherited {VISIBLE}" if limited else "this node"
        return _without_prohibited(serving(allowed, request, scope), request.count)
    named = []
    for device in find_devices(request.named, gpus):
        inside = [one for one in usable_devices(gpus) if device.contains(one)]
        if not inside or (len(inside) > 1 and not request.each):
            raise BadInput(
                f"device {device.label} holds {len(inside) or 'no'} devices that CUDA can use. "
                "Name one from `gpuyard mig list`, or add --each for all."
            )
        named += inside
    for device in named:
        if device not in allowed:
            raise BadInput(f"device {device.label} is outside the inherited {VISIBLE}. Unset that.")
    named = serving(list({device.label: device for device in named}.values()), request)
    return _without_prohibited(named, len(named))


def _without_prohibited(devices: Sequence[Device], needed: int) -> list[Device]:
    """No job ends to free such a GPU, so a wait for it would hold the queue up for good."""
    closed = [device for device in devices if device.gpu.compute_mode == "prohibited"]
    if len(devices) - len(closed) < needed:
        raise BadInput(
            f"the job needs {name_gpus([device.gpu.index for device in closed])}, where the "
            "compute mode is prohibited. Ask for other GPUs or fewer, or see `gpuyard doctor`."
        )
    return [device for device in devices if device not in closed]


def choose(
    node: Node, gpus: Sequence[Gpu], claim: Claim, ticket: int | None = None
) -> list[Device]:
    """The devices to take now. Raises Busy, which names what is in the way."""
    held = leases.read_leases(node.host)
    parents = own_parents(held)
    try:
        return _choose(node, gpus, claim, past_parents(held, parents, gpus), ticket)
    except Busy:
        if parents:
            _refuse_waiting_on(only_parents(held, parents), node, gpus, claim)
        raise


def company_on(
    node: Node, device: Device, holders: Sequence[Holder], request: Request, uid: int
) -> Company:
    """Who is on `device`. Only for a job that would share it are its processes traced."""
    strays = strays_on(device, holders) if request.soft or request.share else ()
    exclusive = device.gpu.compute_mode == "exclusive"  # only then is the daemon worth asking
    common = request.soft and exclusive and Daemon(node.host, [device]).is_common
    return Company(device, holders, strays, uid, common)


def acquire(
    node: Node, claim: Claim, tell: Tell, on_wait: Callable[[], None] = lambda: None
) -> list[Grant]:
    """A grant for each process to start. Jobs that wait are served in order of arrival."""
    arrived, told = time.monotonic(), False
    attempt = _carve if claim.request.create else _take
    with leases.ticket(node.host, claim.uid) as ticket:
        while True:
            seen, waited_s = bound_names(node.host), time.monotonic() - arrived
            changing = change_under_way(node.host) and not claim.request.create
            terms = replace(claim.terms, waited_s=round(waited_s, 1) if told else 0)
            # Two jobs of one user must not both find the last of the quota free.
            counting = nullcontext() if claim.quota is None else in_turn(node.host, f"{claim.uid}")
            try:
                if changing:  # a half-made layout may yet be undone
                    raise Busy("the node's partitions are being changed.")
                with counting:
                    if grants := attempt(node, claim, terms, ticket, tell):
                        return grants
                continue
            except Busy as busy:
                if claim.wait_s and waited_s >= claim.wait_s:
                    raise Busy(f"gave up after {format_duration(waited_s)}: {busy}") from None
                if not claim.wait_s and not (changing and waited_s < _CHANGE_WAIT_S):
                    raise Busy(f"{busy}{TO_QUEUE}") from None
                if isinstance(busy, OverQuota):
                    ticket.want((), str(claim.request), over_quota=True)
                if not told:
                    tell(f"Waiting, since {busy}")
                told = True
                if claim.wait_s:
                    on_wait()
            node.release()  # an open connection would block a change of MIG mode
            again = time.monotonic() + (_POLL_S if changing else _DRIVER_POLL_S)
            again = min(again, arrived + (claim.wait_s or math.inf))
            while time.monotonic() < again and bound_names(node.host) == seen:
                time.sleep(_POLL_S)


def _choose(
    node: Node, gpus: Sequence[Gpu], claim: Claim, held: Leases, ticket: int | None
) -> list[Device]:
    request = claim.request
    possible = candidates(gpus, request)
    needed = len(possible) if request.named or (request.each and claim.wait_s) else request.count

    def check_quota_for(devices: Sequence[Device]) -> None:
        wanted = [(device, request.caps_on(device)) for device in devices]
        check_quota(held, gpus, claim.uid, claim.quota, wanted, ticket)

    cheapest = sorted(possible, key=lambda d: added_gpus(held, claim.uid, d, request.caps_on(d)))
    check_quota_for(cheapest[:needed])
    companies = {
        d.label: company_on(node, d, held.holders(d), request, claim.uid) for d in possible
    }
    obstacles = {
        device.label: obstacle(companies[device.label], request, held.promised(device, ticket))
        for device in possible
    }
    withheld = withheld_gpus(node.host, gpus)
    obstacles |= {device.label: WHY for device in possible if device.gpu.index in withheld}
    free = [device for device in possible if obstacles[device.label] is None]
    if len(free) < needed:
        lines = [f"  {label}  {why}" for label, why in obstacles.items() if why]
        if len(lines) > _MOST_NAMED:
            lines[_MOST_NAMED:] = [f"  and {len(lines) - _MOST_NAMED} more"]
        if ahead := [w for w in held.ahead(ticket) if any(map(w.waits_for, possible))]:
            lines.append(f"Ahead in the queue: {', '.join(map(str, ahead[:_MOST_NAMED]))}.")
        summary = f"too few devices that serve the job are free ({len(free)} of {len(possible)}):"
        raise Busy("\n".join([summary, *lines]))
    if request.named or request.each:
        chosen = free
    elif request.share or request.soft:
        affordable = _within_quota(free, held, gpus, claim) or free
        chosen = [best_shared([companies[device.label] for device in affordable], request.soft)]
    elif request.count > 1:
        chosen = best_connected(free, request.count, read_topology(node, gpus))
    else:
        chosen = free[:1]
    try:
        check_quota_for(chosen)
    except (BadInput, OverQuota) as error:  # a smaller device would do, so it keeps its place
        if request.each:
            raise
        raise Busy(f"the devices that are free are too large: {error}") from None
    return chosen


def _refuse_waiting_on(parents: Leases, node: Node, gpus: Sequence[Gpu], claim: Claim) -> None:
    """Stop a job that could not start even if only the jobs that it is part of were left."""
    try:
        _choose(node, without_processes(gpus), claim, parents, None)
    except Busy as busy:
        raise GpuyardError(
            f"{busy}\nThis command is part of the job that holds them, so no wait could end. "
            "Run it without `gpuyard run`: it has the job's devices already."
        ) from None


def _take(
    node: Node, claim: Claim, terms: Terms, ticket: leases.Ticket, tell: Tell
) -> list[Grant] | None:
    """None if the node changed under us."""
    request, gpus, lost_to = claim.request, node.gpus(), set[str]()
    while True:
        try:
            chosen = choose(node, gpus, claim, ticket.number)
        except NotInLayout as error:
            if not claim.wait_s or VISIBLE in os.environ or not some_layout_serves(gpus, request):
                raise
            ticket.want((), str(request))
            raise Busy(f"{error}\nIt will start once `gpuyard mig apply` has made one.") from None
        except Busy as busy:
            if claim.wait_s and not isinstance(busy, OverQuota):
                # A waiter must not keep others from a device that its quota would not let it take.
                held = leases.read_leases(node.host)
                ticket.want(
                    _within_quota(candidates(gpus, request), held, gpus, claim), str(request)
                )
            raise
        with ExitStack() as undo:
            groups = [(device,) for device in chosen] if request.each else [tuple(chosen)]
            try:
                grants = [
                    Grant(g, undo.enter_context(_lease(node, g, claim, terms))) for g in groups
                ]
            except leases.Leased as taken:
                if taken.device.label in lost_to:  # twice, yet the table shows it free
                    raise Busy(f"{taken}.") from None
                lost_to.add(taken.device.label)
                continue
            # Only now can nothing be destroyed under us. Look again.
            now = {(d.label, d.uuid): d for d in usable_devices(node.gpus())}
            for device in chosen:
                found = now.get((device.label, device.uuid))
                if (
                    not found
                    or found.processes is None
                    or (found.jobs and not request.caps_on(device))
                ):
                    return None
            undo.pop_all()
        if request.each and (skipped := len(candidates(gpus, request)) - len(chosen)):
            tell(f"warning: {skipped} matching devices are busy and left out. --wait takes all.")
        return grants


def _within_quota(
    devices: Sequence[Device], held: Leases, gpus: Sequence[Gpu], claim: Claim
) -> list[Device]:
    left, request = quota_left(held, gpus, claim.uid, claim.quota), claim.request
    return [d for d in devices if added_gpus(held, claim.uid, d, request.caps_on(d)) <= left]


def _lease(node: Node, devices: Sequence[Device], claim: Claim, terms: Terms) -> leases.Lease:
    device, soft = devices[0], claim.request.soft
    caps = claim.request.caps_on(device)
    if caps is None:
        return leases.take(node.host, devices, terms, claim.uid)
    there = leases.read_leases(node.host).holders(device)
    company = company_on(node, device, there, claim.request, claim.uid)

    def admits(holders: Sequence[Holder]) -> bool:
        return company._replace(holders=holders).refusal(caps, soft) is None

    terms = replace(terms, soft=soft, sms=caps.sms)
    return leases.reserve(node.host, device, caps.memory_bytes, admits, terms, claim.uid)


def _carve(
    node: Node, claim: Claim, terms: Terms, ticket: leases.Ticket, tell: Tell
) -> list[Grant]:
    from gpuyard.mig.apply.carve import carve
    from gpuyard.mig.plan.solve import NoRoom

    request, every = claim.request, node.gpus()
    gpus, profile = slice_to_create(every, request)
    # While MIG is on, a GPU's own place in the queue stands for its free room.
    rooms, held = [Device(gpu) for gpu in gpus if gpu.mig_enabled], leases.read_leases(node.host)
    drains = {room.gpu.index: w for room in rooms for w in held.promised(room, None) if w.drain}
    if drains and len(drains) == len(rooms):
        if claim.wait_s:
            ticket.want(rooms, str(request))
        raise Busy(f"the room is kept clear for a change of partitions: {drains.popitem()[1]}.")
    try:
        if claim.quota is not None:
            wanted = [(to_be_carved(gpus, request), None)]
            check_quota(held, every, claim.uid, claim.quota, wanted, ticket.number)
        if any(not w.drain for room in rooms for w in held.promised(room, ticket.number)):
            raise NoRoom("an earlier job waits for room.")
        among = [gpu.index for gpu in gpus if gpu.index not in drains]
        device, lease = carve(
            node, memory_bytes=request.least_bytes, profile=profile, among=among, tell=tell
        )
    except NoRoom as error:
        if not drains:  # else the layout is about to change
            require_room_to_come(node, request)
        if claim.wait_s:
            ticket.want(rooms, str(request))
        raise Busy(str(error)) from None
    lease.terms = replace(terms, since=lease.terms.since, starter=os.getpid())
    lease.name(claim.uid, os.getpid())
    return [Grant((device,), lease)]
