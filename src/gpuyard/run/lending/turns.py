"""What a device has to spare, and which of its background jobs have that. All of it is pure.

A user alone has as many jobs awake as fit. Several users have one each, since the GPU divides its
time by processes. The rest take turns, the user who was served longest ago first.
"""

import math
from collections.abc import Sequence

from gpuyard.model.gpu import held_bytes
from gpuyard.model.lease import Holder
from gpuyard.model.units import GIB, format_size
from gpuyard.run.company import Company, processes_text
from gpuyard.run.parking.room import enough_of
from gpuyard.run.parking.waking import Plan

# Beside a lender without a cap, for what it takes unseen by the library: contexts, code and stacks.
_HEADROOM_BYTES, _MOST_HEADROOM_SHARE = 2 * GIB, 0.1


def lenders_on(company: Company) -> list[Holder]:
    """Those whose work a background job must wait for."""
    return [holder for holder in company.present if holder.lends]


def spare_bytes(company: Company) -> int:
    """For all of its background jobs, beyond their CUDA contexts."""
    promised = sum(max(h.memory_bytes or h.least_bytes, h.host_bytes) for h in company.present)
    if any(not lender.soft for lender in lenders_on(company)):
        headroom = min(_HEADROOM_BYTES, _MOST_HEADROOM_SHARE * (company.device.memory_bytes or 0))
        promised = max(promised, held_bytes(company.jobs)) + int(headroom)
    return company.capacity_bytes(soft=True) - promised


def refusal(own: Holder, company: Company) -> str | None:
    """Why the job, which is of the company, could not run even if no other background job did."""
    owners = [holder for holder in company.present if not holder.background]
    if closed := [owner for owner in owners if not owner.lends]:
        return f"leased to {closed[0]}"
    if closed := [owner for owner in owners if owner.withholds]:
        return f"needed by {closed[0]}"
    if company.strays:
        return f"in use by {processes_text(company.strays)}"
    if company.device.processes is None:
        return "its processes cannot be seen, so it may be in use"
    if (short := _need(own, company) - spare_bytes(company)) > 0:
        return f"only {format_size(max(0, (own.memory_bytes or 0) - short))} of it is spare"
    return None


def reason_to_go(own: Holder, company: Company) -> str | None:
    """Why a job that is awake must give way, if it must. The latest to have come go first."""
    earlier = [one for one in company.borrowers if _arrival(one) <= _arrival(own)]
    if why := refusal(own, company):
        return why
    fits = sum(_need(one, company) for one in earlier) <= spare_bytes(company)
    return None if fits else "its memory is needed"


def plan_turn(own: Holder, company: Company) -> Plan:
    """For a job that is parked. Only what is no background job gives a `why_not`."""
    if why := refusal(own, company):
        return Plan(why, blockers=company.present)
    awake, spare = company.borrowers, spare_bytes(company)
    others = [one for one in company.holders if one.background and one.job != own.job]
    waiting = [one for one in others if one.work_waiting and _need(one, company) <= spare]

    def place(job: Holder) -> tuple[float, ...]:
        users = [one for one in (own, *others) if one.uid == job.uid]
        served = max(math.inf if one.has_room else one.woke or 0 for one in users)
        return served, job.woke or 0, job.since or 0

    users_own = [one for one in awake if one.uid == own.uid]
    if before := [one for one in waiting if not one.has_room and place(one) < place(own)]:
        # Other users may take turns for ever beside a small job of its own user's.
        is_users_next = all(one.uid != own.uid for one in before)
        asked = [one for one in users_own if one.yields and is_users_next]
        return Plan(to_park=asked, blockers=awake or before)

    def serves(leaving: Sequence[Holder]) -> bool:
        then = [own, *(one for one in awake if one not in leaving)]
        is_fair = len({one.uid for one in then}) in (1, len(then))
        return is_fair and sum(_need(one, company) for one in then) <= spare

    if serves(()):
        return Plan()
    # Beside other users, it takes the place of its own user's job, whoever else must leave.
    leaving = users_own if users_own != awake else []
    if not serves(leaving):
        order = sorted(awake, key=lambda one: (not one.idle_since, one.woke or 0))
        leaving = leaving + enough_of(order, lambda more: serves([*leaving, *more]))
    return Plan(to_park=[one for one in leaving if one.yields], blockers=leaving)


def _need(job: Holder, company: Company) -> int:
    return max(0, (job.memory_bytes or 0) - company.kept_by(job))


def _arrival(job: Holder) -> tuple[float, str]:
    return job.since or 0, job.job or ""
