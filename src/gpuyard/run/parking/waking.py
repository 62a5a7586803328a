"""A parked job's way back to its room: at the head of the queue, and by asking others to park."""

import socket
from collections.abc import Sequence
from contextlib import nullcontext
from typing import NamedTuple

from gpuyard.driver.node import Node
from gpuyard.host.leases import Lease, Leased, Ticket, address_of, read_leases
from gpuyard.host.socket_names import connect, in_turn
from gpuyard.model.gpu import Gpu
from gpuyard.model.lease import Holder, Leases, Waiter, WaitRequest
from gpuyard.run.company import Company
from gpuyard.run.fairness.quota import Quota
from gpuyard.run.parking.protocol import Ask
from gpuyard.run.parking.room import ask, enough_of, in_order_of_parking
from gpuyard.run.request import Grant

_OVER_QUOTA = "your other jobs hold your quota"


class Need(NamedTuple):
    """What the job `job` needs: its grant, with `least_bytes`, within its user's `quota`."""

    job: str
    uid: int
    grant: Grant
    least_bytes: int
    quota: float | None
    takes_turns: bool


class Plan(NamedTuple):
    """Why it cannot wake now, if it cannot. If it `holds_up` others, they keep off its device."""

    why_not: str | None = None
    to_park: Sequence[Holder] = ()
    blockers: Sequence[Holder | Waiter] = ()
    holds_up: bool = False
    over_quota: bool = False


def plan_waking(need: Need, leases: Leases, gpus: Sequence[Gpu], ticket: int) -> Plan:
    """It goes by the leases alone, which is quick. Whether the memory is free, the driver says."""
    device = need.grant.device

    def refusal(now: Leases) -> str | None:
        return room_refusal(need, [one for one in now.holders(device) if one.job != need.job])

    def within_quota(now: Leases) -> bool:
        return need.quota is None or Quota(now, gpus, need.uid, need.quota).allows(need.grant)

    def serves(parked: Sequence[Holder]) -> bool:
        return not refusal(then := leases.with_parked(parked)) and within_quota(then)

    present = [one for one in leases.holders(device) if one.has_room]
    order = in_order_of_parking(leases.all_holders, also_working=need.takes_turns)
    if why := refusal(leases.with_parked(present)):
        return Plan(f"device {device.label}: {why}")
    if not within_quota(leases.with_parked(order)):
        own = [one for one in leases.all_holders if one.uid == need.uid and one.has_room]
        return Plan(_OVER_QUOTA, blockers=own, over_quota=True)
    earlier = [w for w in leases.ahead(ticket) if w.waking and w.ticket < ticket]
    if ahead := [waiter for waiter in earlier if waiter.waits_for(device)]:
        return Plan(f"the job of {ahead[-1]} wakes first", blockers=ahead[-1:], holds_up=True)
    if serves(()):
        return Plan()
    why = f"device {device.label}: {why}" if (why := refusal(leases)) else _OVER_QUOTA
    return Plan(why, enough_of(order, serves), present, holds_up=True)


def room_refusal(need: Need, others: Sequence[Holder]) -> str | None:
    """Why the job cannot have its room beside these, if it cannot."""
    # A grant has the processes of long ago.
    company = Company(need.grant.device, (), (), need.uid).without_jobs()._replace(holders=others)
    return company.refusal(need.grant.caps, need.grant.soft, max(1, need.least_bytes))


class Waker:
    """A keeper's place in the queue. A hang-up on one of its `sockets` is worth another try."""

    def __init__(self, node: Node, lease: Lease) -> None:
        self._node, self._lease = node, lease
        self._ticket: Ticket | None = None
        self._open: dict[tuple[str, bool], socket.socket] = {}

    @property
    def sockets(self) -> list[socket.socket]:
        """To those that it waits for."""
        return list(self._open.values())

    def hear(self, ready: Sequence[int]) -> bool:
        """Whether any has hung up."""
        gone = [key for key, connection in self._open.items() if connection.fileno() in ready]
        for key in gone:
            self._open.pop(key).close()
        return bool(gone)

    def reclaim(self, need: Need, pid: int, shown_pid: int) -> str | None:
        """None once the job has its room; else why not."""
        host, device = self._node.host, need.grant.device
        self._ticket = self._ticket or Ticket(host, WaitRequest(uid=need.uid, waking=shown_pid))
        with nullcontext() if need.quota is None else in_turn(host, str(need.uid)):
            gpus = () if need.quota is None else self._node.gpus()
            self._node.release(keep_facts=True)
            plan = plan_waking(need, read_leases(host), gpus, self._ticket.number)
            if not plan.why_not:
                try:
                    self._lease.resume(device, lambda others: not room_refusal(need, others), pid)
                    return None
                except Leased as error:
                    plan = Plan(str(error), holds_up=True)
        self._ticket.want([device] * plan.holds_up, f"to wake on {device.label}", plan.over_quota)
        self._follow(plan, b"turn" if need.takes_turns else b"room")
        return plan.why_not

    def withdraw(self) -> None:
        """Leave the queue, and take back what was asked of others."""
        self._follow(Plan(), b"room")
        if self._ticket:
            self._ticket.leave()
        self._ticket = None

    def _follow(self, plan: Plan, what: Ask) -> None:
        host = self._node.host
        asked = {(address_of(one), True): one for one in plan.to_park}
        wanted = {(address_of(one), False) for one in plan.blockers} | asked.keys()
        for key in self._open.keys() - wanted:
            self._open.pop(key).close()
        for key in wanted - self._open.keys():
            if made := ask(host, asked[key], what) if key in asked else connect(host, key[0]):
                self._open[key] = made
