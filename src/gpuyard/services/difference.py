"""How the replicas that run differ from those that the file asks for."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpuyard.model.errors import BadInput
from gpuyard.model.lease import Holder
from gpuyard.services.records import Key, Record
from gpuyard.services.wanted import OPTIONS, PLACING, Definition, Wanted


class Change(NamedTuple):
    """A replica that runs as `old`, on `port`, and whose `keys` have changed since."""

    wanted: Wanted
    old: Holder
    port: int | None
    keys: Sequence[str]

    @property
    def moves(self) -> bool:
        """Whether it needs a new place."""
        return not PLACING.isdisjoint(self.keys)


class Difference(NamedTuple):
    """`others` count as replicas, but were not started by `up`, which therefore leaves them.

    The `finished` ones are work in the background that is done, and is not to be done again.
    """

    new: list[Wanted]
    changed: list[Change]
    surplus: list[Holder]
    current: list[Holder]
    others: list[Holder]
    finished: Sequence[Key] = ()

    @property
    def is_none(self) -> bool:
        """Whether there is nothing to do."""
        return not (self.new or self.changed or self.surplus)

    @property
    def to_start(self) -> list[Wanted]:
        """The new ones, and the replacements."""
        return [*self.new, *(change.wanted for change in self.changed)]

    @property
    def leaving(self) -> list[Holder]:
        """Those whose places will be free."""
        return [*self.surplus, *(change.old for change in self.changed if change.moves)]


def key_of(holder: Holder) -> Key:
    """Which replica it is."""
    return holder.workload or "", holder.replica or 0


def named(key: Key) -> str:
    """Such as `chat/0`."""
    return f"{key[0]}/{key[1]}"


def compare(
    wanted: Sequence[Wanted], ours: Mapping[Holder, Definition], others: Sequence[Holder]
) -> Difference:
    """Replicas that are not ready are replaced first, since they serve nobody."""
    running = {key_of(holder): holder for holder in ours}
    taken = {key_of(holder) for holder in others}
    new, changed, current = [], [], []
    for one in wanted:
        if (old := running.get(one.key)) is None:
            new += [one] * (one.key not in taken)
        elif keys := one.definition.changes(ours[old]):
            changed.append(Change(one, old, ours[old].port, keys))
        else:
            current.append(old)
    kept = {*current, *(change.old for change in changed)}
    changed.sort(key=lambda change: change.old.phase == "ready")
    surplus = sorted((holder for holder in ours if holder not in kept), key=key_of)
    keys_wanted = {one.key for one in wanted}
    left = [one for one in others if one.project or key_of(one) in keys_wanted]
    return Difference(new, changed, surplus, current, sorted(left, key=key_of))


def without_finished(difference: Difference, last: Mapping[Key, Record]) -> Difference:
    """Training that started again would overwrite its results."""

    def is_done(one: Wanted) -> bool:
        record = last.get(one.key)
        is_same = record and record.has_finished and record.definition == one.definition.digest
        return bool(is_same) and one.workload.background

    finished = [one.key for one in difference.new if is_done(one)]
    new = [one for one in difference.new if one.key not in finished]
    return difference._replace(new=new, finished=finished)


def without_forgotten_options(difference: Difference) -> Difference:
    """An option that is left out is no change. It is refused where a replica would lose it."""
    changed, current = [], list(difference.current)
    for change in difference.changed:
        has = change.wanted.definition.keys
        lost = [key for key in change.keys if key in OPTIONS and key not in has]
        lost = [] if change.wanted.workload.background and lost == ["--soft"] else lost
        if len(lost) == len(change.keys):
            current.append(change.old)
        elif lost:
            raise BadInput(
                f"{named(change.wanted.key)} has changed, and was started with {lost[0]}. Add that "
                "again; or, to do without it, run `gpuyard down` first."
            )
        else:
            changed.append(change)
    return difference._replace(changed=changed, current=current)
