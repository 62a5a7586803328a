"""Items into the fewest bins, where each has a size in several dimensions.

The last dimension is a crowd: an item goes only into a bin whose whole crowd it bears.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import highspy

from gpuyard.fitting.packing import exact_solver

Size = tuple[int, ...]
_MOST_VARIABLES = 20_000


class Bin(NamedTuple):
    """Bins of one `kind` give an item the same size. One that is `in_use` costs nothing more."""

    kind: int
    room: Size
    in_use: bool
    crowd: int = 0  # that it has already


class Item(NamedTuple):
    """`number` like items, and their size in each kind of bin that can hold them."""

    number: int
    sizes: Mapping[int, Size]
    max_neighbour_load: int = 1 << 30


class Packed(NamedTuple):
    """For each bin, how many of each item, by position."""

    contents: list[Counter[int]]
    optimal: bool


def pack_items(
    items: Sequence[Item], bins: Sequence[Bin], most_new: int, exact: bool
) -> Packed | None:
    """A packing that opens at most `most_new` bins, or None. Unless `exact`, the first found."""
    first = _first_fit(items, bins)
    opened = newly_used(first, bins) if first else 0
    found = first if first and opened <= most_new else None
    if found and opened <= _at_least(items, bins):
        return Packed(found, True)
    # No better packing opens more bins of one kind than this one opens in all.
    most = opened - 1 if found else most_new
    seen: Counter[Bin] = Counter()
    usable = []
    for position, one in enumerate(bins):
        seen[one] += 1
        if one.in_use or seen[one] <= most:
            usable.append(position)
    if not exact or len(usable) * len(items) > _MOST_VARIABLES:
        return Packed(found, False) if found else None
    better, proven = _solve(items, bins, usable, most)
    best = better or found
    return Packed(best, proven) if best else None


def newly_used(contents: Sequence[Counter[int]], bins: Sequence[Bin]) -> int:
    """How many bins a packing opens."""
    return sum(bool(held) and not one.in_use for one, held in zip(bins, contents, strict=True))


def _how_many(size: Size | None, room: Sequence[int]) -> int:
    if size is None:
        return 0
    return max(0, min(left // part for part, left in zip(size, room, strict=True) if part))


def _first_fit(items: Sequence[Item], bins: Sequence[Bin]) -> list[Counter[int]] | None:
    """The largest items first, into the bins in use and then the largest."""
    order = sorted(
        range(len(bins)), key=lambda at: (not bins[at].in_use, [-n for n in bins[at].room])
    )
    largest = [max(column) or 1 for column in zip(*(one.room for one in bins), strict=True)]

    def bulk(item: Item) -> float:
        size = max(item.sizes.values())
        return max(part / whole for part, whole in zip(size, largest, strict=False))

    rooms, crowds = [list(one.room) for one in bins], [one.crowd for one in bins]
    contents: list[Counter[int]] = [Counter() for _ in bins]
    for number, item in sorted(enumerate(items), key=lambda pair: -bulk(pair[1]) if bins else 0):
        left = item.number
        for at in order:
            size = item.sizes.get(bins[at].kind)
            # What its own limit leaves of the last dimension's room, here and for later items.
            room = [*rooms[at][:-1], min(rooms[at][-1], item.max_neighbour_load - crowds[at])]
            if size and (taken := min(left, _how_many(size, room))):
                crowds[at] += taken * size[-1]
                contents[at][number], left = taken, left - taken
                rooms[at] = [free - taken * part for free, part in zip(room, size, strict=True)]
            if not left:
                break
        if left:
            return None
    return contents


def _at_least(items: Sequence[Item], bins: Sequence[Bin]) -> int:
    """How many bins must be opened, if items could be poured."""
    least = 0
    for axis in range(len(bins[0].room)):
        needed = sum(
            item.number * min(size[axis] for size in item.sizes.values()) for item in items
        )
        needed -= sum(max(0, one.room[axis]) for one in bins if one.in_use)
        rooms = sorted((one.room[axis] for one in bins if not one.in_use), reverse=True)
        least = max(least, sum(total < needed for total in accumulate(rooms, initial=0)))
    return least


def _solve(
    items: Sequence[Item], bins: Sequence[Bin], usable: Sequence[int], most_new: int
) -> tuple[list[Counter[int]] | None, bool]:
    """The best packing within `most_new`, and whether it, or that there is none, is proven."""
    solver = exact_solver()
    opens = {at: solver.addBinary() for at in usable}
    takes = {}
    for at in usable:
        kind, room, _, crowd = bins[at]
        held = {}
        for number, item in enumerate(items):
            if most := min(item.number, _how_many(item.sizes.get(kind), room)):
                held[number] = takes[at, number] = solver.addIntegral(ub=most)
                solver.addConstr(held[number] - most * opens[at] <= 0)
        for axis, left in enumerate(room):
            if load := [
                items[n].sizes[kind][axis] * x
                for n, x in held.items()
                if items[n].sizes[kind][axis]
            ]:
                solver.addConstr(solver.qsum(load) - left * opens[at] <= 0)
        _bound_crowd(solver, items, held, kind, crowd, room[-1])
    for number, item in enumerate(items):
        if not (places := [takes[at, number] for at in usable if (at, number) in takes]):
            return None, True
        solver.addConstr(solver.qsum(places) == item.number)
    earlier: dict[Bin, int] = {}
    new = [at for at in usable if not bins[at].in_use]
    for at in new:  # like bins are opened in order, which spares the solver their permutations
        if bins[at] in earlier:
            solver.addConstr(opens[at] - opens[earlier[bins[at]]] <= 0)
        earlier[bins[at]] = at
    if new:
        solver.addConstr(solver.qsum(opens[at] for at in new) <= most_new)
    solver.minimize(solver.qsum(opens[at] for at in new or usable))
    settled = (highspy.HighsModelStatus.kOptimal, highspy.HighsModelStatus.kInfeasible)
    proven = solver.getModelStatus() in settled
    if not solver.getSolution().value_valid:
        return None, proven
    values = solver.getSolution().col_value
    contents: list[Counter[int]] = [Counter() for _ in bins]
    for (at, number), taken in takes.items():
        contents[at] += Counter({number: round(values[taken.index])})
    return contents, proven


def _bound_crowd(
    solver: Any, items: Sequence[Item], held: Mapping[int, Any], kind: int, crowd: int, room: int
) -> None:
    """In one bin, the limit of each item binds if that item is there."""
    added = solver.qsum(items[number].sizes[kind][-1] * taken for number, taken in held.items())
    most = min(room, sum(items[n].sizes[kind][-1] * items[n].number for n in held))
    for number, taken in held.items():
        if (left := items[number].max_neighbour_load - crowd) < most:
            there = solver.addBinary()
            solver.addConstr(taken - items[number].number * there <= 0)
            solver.addConstr(added + (most - left) * there <= most)
