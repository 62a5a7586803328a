"""A parked job's way back to its room: at the head of the queue, and by asking others to park."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import NamedTuple

from gpuyard.driver.node import Node
from gpuyard.host.leases import Lease, Leased, Ticket, read_leases
from gpuyard.host.socket_names import in_turn
from gpuyard.model.gpu import Gpu
from gpuyard.model.lease import Holder, Leases, Terms, Waiter, WaitRequest
from gpuyard.run.company import Company
from gpuyard.run.fairness.quota import Quota
from gpuyard.run.parking.room import Calls, enough_of, in_order_of_parking
from gpuyard.run.request import Grant

_OVER_QUOTA = "your other jobs hold your quota"


class Need(NamedTuple):
    """What the job `job` needs: its grant, with `least_bytes`, within its user's `quota`.

    It has had its lease, on these `terms`, since their `since`.
    """

    job: str
    uid: int
    grant: Grant
    least_bytes: int
    quota: float | None
    takes_turns: bool
    terms: Terms = Terms()


class Plan(NamedTuple):
    """Why it cannot wake now, if it cannot. If it `holds_up` others, they keep off its device."""

    why_not: str | None = None
    to_park: Sequence[Holder] = ()
    blockers: Sequence[Holder | Waiter] = ()
    holds_up: bool = False
    over_quota: bool = False

    @property
    def is_clear(self) -> bool:
        """Whether it can wake now."""
        return not (self.why_not or self.to_park or self.blockers)


def plan_waking(need: Need, leases: Leases, gpus: Sequence[Gpu], ticket: int) -> Plan:
    """It goes by the leases alone, which is quick. Whether the memory is free, the driver says."""
    device = need.grant.device

    def refusal(now: Leases) -> str | None:
        return room_refusal(need, [one for one in now.holders(device) if one.job != need.job])

    def within_quota(now: Leases) -> bool:
        return need.quota is None or Quota(now, gpus, need.uid, need.quota).allows(need.grant)

    def serves(parked: Sequence[Holder]) -> bool:
        return not refusal(then := leases.with_parked(parked)) and within_quota(then)

    present = [one for one in leases.holders(device) if one.is_present]
    order = in_order_of_parking(leases.all_holders, also_working=need.takes_turns)
    if why := refusal(leases.with_parked(present)):
        return Plan(f"device {device.label}: {why}")
    if not within_quota(leases.with_parked(order)):
        own = [one for one in leases.all_holders if one.uid == need.uid and one.is_present]
        return Plan(_OVER_QUOTA, blockers=own, over_quota=True)
    earlier = [w for w in leases.ahead(ticket) if w.keeps_place or (w.waking and w.ticket < ticket)]
    if ahead := [waiter for waiter in earlier if waiter.waits_for(device)]:
        return Plan(f"the job of {ahead[-1]} wakes first", blockers=ahead[-1:], holds_up=True)
    if serves(()):
        return Plan()
    why = f"device {device.label}: {why}" if (why := refusal(leases)) else _OVER_QUOTA
    return Plan(why, enough_of(order, serves), present, holds_up=True)


def room_refusal(need: Need, others: Sequence[Holder]) -> str | None:
    """Why the job cannot have its room beside these, if it cannot.

    Others' replicas keep enough room for their turns. Those that came before it keep all of theirs,
    unless they take turns.
    """
    # A grant has the processes of long ago.
    company = Company(need.grant.device, (), (), need.uid).without_jobs()._replace(holders=others)

    def refusal(holders: Sequence[Holder]) -> str | None:
        beside = company._replace(holders=holders)
        return beside.refusal(need.grant.caps, need.grant.soft, max(1, need.least_bytes))

    kept = [one for one in others if one.keeps_room and not one.is_of(need.uid, need.terms.project)]
    if (why := refusal(others)) or not kept:
        return why
    earlier = [one for one in kept if (one.since or 0) < (need.terms.since or 0)]
    if refusal([one.as_if_awake() for one in earlier]):
        earlier = []
    awake = [one.as_if_awake() if one in earlier else one for one in others]
    return refusal(awake) or refusal(company.squeezed(kept).holders)


class Waker:
    """A keeper's place in the queue. A hang-up on one of its `calls` is worth another try."""

    def __init__(self, node: Node, lease: Lease) -> None:
        self.calls = Calls(node.host)
        self._node, self._lease = node, lease
        self._ticket: Ticket | None = None

    def reclaim(self, need: Need, pid: int, shown_pid: int) -> str | None:
        """None once the job has its room, which background jobs are asked to leave; else why."""
        host, device = self._node.host, need.grant.device
        self._ticket = self._ticket or Ticket(host, WaitRequest(uid=need.uid, waking=shown_pid))
        with nullcontext() if need.quota is None else in_turn(host, str(need.uid)):
            gpus = () if need.quota is None else self._node.gpus()
            self._node.release(keep_facts=True)
            plan = plan_waking(need, read_leases(host), gpus, self._ticket.number)
            if not plan.why_not:
                try:
                    self._lease.resume(device, lambda others: not room_refusal(need, others), pid)
                    there = read_leases(host, with_queue=False).holders(device)
                    self.calls.keep([one for one in there if one.borrows], b"way")
                    return None
                except Leased as error:
                    plan = Plan(str(error), holds_up=True)
        self._ticket.want([device] * plan.holds_up, f"to wake on {device.label}", plan.over_quota)
        self.calls.keep(plan.to_park, b"turn" if need.takes_turns else b"room", plan.blockers)
        return plan.why_not

    def withdraw(self) -> None:
        """Leave the queue, and take back what was asked of others."""
        self.calls.keep()
        if self._ticket:
            self._ticket.leave()
        self._ticket = None
