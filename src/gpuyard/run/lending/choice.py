"""Where a background job starts, and how; or why it cannot yet."""

from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from gpuyard.model.caps import SmShare
from gpuyard.model.lease import Holder, Leases, Waiter
from gpuyard.run.choice import NodeState, Turn, closed_to_all, too_few_free
from gpuyard.run.company import WHOLE_ENOUGH, Company
from gpuyard.run.fairness.busy import Blocker, Busy
from gpuyard.run.lending.turns import lenders_on, plan_turn, refusal
from gpuyard.run.request import Grant

# Under MPS a lender starts on the rest at once, while the background job's last kernel ends.
BACKGROUND_SMS = SmShare(75, percent=True)


def ahead_in_background(leases: Leases, uid: int, ticket: int | None) -> list[Waiter]:
    """Drains, and then its like: those of users with fewer background jobs, and earlier ones."""
    jobs = Counter(holder.uid for holder in leases.all_holders if holder.background)
    alike = [one for one in leases.queue if one.background and not one.stopped]
    own = jobs[uid], ticket or max((one.ticket + 1 for one in alike), default=0)
    places = {waiter: (jobs[waiter.uid], waiter.ticket) for waiter in alike}
    before = sorted((one for one in alike if places[one] < own), key=places.__getitem__)
    return [*(one for one in leases.ahead(None) if one.drain), *before]


def choose_background(offers: Sequence[Grant], now: NodeState, turn: Turn) -> Grant:
    """Where it can run at once, and has most to itself. Raises Busy."""
    companies = [now.companies[offer.device.label] for offer in offers]
    obstacles = [_obstacle(offer, now, turn) for offer in offers]
    free = [
        (settled(offer, company), company)
        for offer, company, why in zip(offers, companies, obstacles, strict=True)
        if not why
    ]
    if not free:
        raise _busy(too_few_free(offers, obstacles, turn), offers, now, turn)

    def rank(pair: tuple[Grant, Company]) -> tuple[bool, int]:
        grant, company = pair
        return grant.awaits_turn, sum(one.has_room or one.background for one in company.holders)

    return min(free, key=rank)[0]


def settled(offer: Grant, company: Company) -> Grant:
    """With whether it must wait for its turn, and whether it runs under MPS.

    That is quicker to give way, but shares faults, so it is only for lenders of the same user.
    """
    own, joined = _joining(offer, company)
    grant = offer._replace(awaits_turn=not plan_turn(own, joined).is_clear)
    lenders, sm_count = lenders_on(company), offer.device.sm_count
    if not (offer.caps and lenders and sm_count) or company.common_daemon:
        return grant
    if not all(lender.soft and lender.uid == company.uid for lender in lenders):
        return grant
    return grant._replace(soft=True, caps=replace(offer.caps, sms=BACKGROUND_SMS.of(sm_count)))


def admission_refusal(offer: Grant, company: Company) -> str | None:
    """Why it cannot come beside these, if it cannot."""
    if offer.device.gpu.compute_mode == "exclusive":
        return "its compute mode is exclusive, so the job could not give way"
    if why := refusal(*_joining(offer, company)) or company.lockout():
        return why
    staying = company._replace(holders=[*company.holders, Holder(kept_bytes=company.context_bytes)])
    for one in company.holders:
        if one.background and refusal(one, staying) and not refusal(one, company):
            return f"another CUDA context would leave too little for {one} to go on"
    # A job that asks for the whole device should get nearly all of it.
    parking = [one for one in company.holders if one.parks]
    kept = sum(max(company.context_bytes, company.kept_by(one)) for one in parking)
    whole = offer.device.memory_bytes or 0
    if kept + company.context_bytes > round((1 - WHOLE_ENOUGH) * whole):
        return f"it has the CUDA contexts of {len(parking)} jobs, and one more would be in the way"
    return None


def _joining(offer: Grant, company: Company) -> tuple[Holder, Company]:
    memory_bytes = offer.caps.memory_bytes if offer.caps else 0
    own = Holder(uid=company.uid, memory_bytes=memory_bytes, background=True, kept_bytes=0)
    own = replace(own, since=max((one.since or 0 for one in company.holders), default=0) + 1)
    return own, company._replace(holders=[*company.holders, own])


def _obstacle(offer: Grant, now: NodeState, turn: Turn) -> str | None:
    device = offer.device
    why = closed_to_all(device, now, turn) or admission_refusal(offer, now.companies[device.label])
    ahead = turn.last_ahead_for(device)
    return why or (f"promised to a background job that waits: {ahead[0]}" if ahead else None)


def _busy(cause: str, offers: Sequence[Grant], now: NodeState, turn: Turn) -> Busy:
    """It keeps its like off a device only if nothing but background jobs is in its way there."""
    wanted = []
    blockers: list[Blocker] = []
    for offer in offers:
        company = now.companies[offer.device.label]
        if refusal(*_joining(offer, company)):
            blockers += [*company.present, *[None] * bool(company.strays)]
        else:
            wanted.append(offer.device)
            blockers += turn.last_ahead_for(offer.device) or company.holders
    return Busy(cause, wanted, list(dict.fromkeys(blockers)))
