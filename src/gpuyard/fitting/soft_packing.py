"""Items into the fewest bins, where each has a size in several dimensions.

The last dimension is a crowd: an item goes only into a bin whose whole crowd it bears.
"""

import math
import random
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import highspy

from gpuyard.fitting.packing import LIMIT_S, exact_solver

Size = tuple[int, ...]
# The solver gets little for improving on a packing, and more where none has been found.
_TO_IMPROVE, _TO_FIND = (600, 1.0), (20_000, LIMIT_S)  # variables, and seconds
_MOST_TRIES, _WORK = 200, 250_000  # of first-fit, in items times bins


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
    least = _at_least(items, bins)
    first = _best_first_fit(items, bins, least, tries=_MOST_TRIES if exact else 1)
    opened = newly_used(first, bins) if first else 0
    found = first if first and opened <= most_new else None
    if found and opened <= least:
        return Packed(found, True)
    # No better packing opens more bins of one kind than this one opens in all.
    most = opened - 1 if found else most_new
    seen: Counter[Bin] = Counter()
    usable = []
    for position, one in enumerate(bins):
        seen[one] += 1
        if one.in_use or seen[one] <= most:
            usable.append(position)
    most_variables, limit_s = _TO_IMPROVE if found else _TO_FIND
    if not exact or len(usable) * len(items) > most_variables:
        return Packed(found, False) if found else None
    better, proven = _solve(items, bins, usable, most, limit_s)
    best = better or found
    return Packed(best, proven) if best else None


def newly_used(contents: Sequence[Counter[int]], bins: Sequence[Bin]) -> int:
    """How many bins a packing opens."""
    return sum(bool(held) and not one.in_use for one, held in zip(bins, contents, strict=True))


def _how_many(size: Size | None, room: Sequence[int]) -> int:
    if size is None:
        return 0
    return max(0, min(left // part for part, left in zip(size, room, strict=True) if part))


def _best_first_fit(
    items: Sequence[Item], bins: Sequence[Bin], least: int, tries: int
) -> list[Counter[int]] | None:
    """The bulkiest items first; then in other orders, until one opens only the `least` bins.

    Each takes the bins of the best packing so far in a new order, with their items together. That
    can need no more bins, and often needs fewer (Culberson's iterated greedy).
    """
    largest = [max(column) or 1 for column in zip(*(one.room for one in bins), strict=True)]

    def bulk(number: int) -> float:
        size = max(items[number].sizes.values())
        parts = (part / whole for part, whole in zip(size, largest, strict=False))
        return max(*parts, _share_of_limit(items[number]))

    bulks, draw = list(map(bulk, range(len(items)))), random.Random(0)
    order = sorted(range(len(items)), key=lambda number: -bulks[number])
    best = _first_fit(items, [(number, items[number].number) for number in order], bins)
    opened = newly_used(best, bins) if best else len(bins)
    for _ in range(1, min(tries, _WORK // (len(items) * (opened + 1)))):
        if best and opened <= least:
            break
        groups = (
            [held for held in best if held]
            if best
            else [Counter({n: items[n].number}) for n in order]
        )
        fullness = [sum(bulks[number] * count for number, count in held.items()) for held in groups]
        ranks = sorted(range(len(groups)), key=lambda at: -fullness[at] * draw.uniform(0.5, 1))
        ranks = ranks[::-1] if best and draw.random() < 0.3 else ranks
        packing = _first_fit(items, [pair for at in ranks for pair in groups[at].items()], bins)
        if packing and newly_used(packing, bins) <= opened:
            best, opened = packing, newly_used(packing, bins)
    return best


def _first_fit(
    items: Sequence[Item], counts: Sequence[tuple[int, int]], bins: Sequence[Bin]
) -> list[Counter[int]] | None:
    """So many of each item, in that order, into the bins in use and then the largest."""
    order = sorted(
        range(len(bins)), key=lambda at: (not bins[at].in_use, [-n for n in bins[at].room])
    )
    rooms, crowds = [list(one.room) for one in bins], [one.crowd for one in bins]
    contents: list[Counter[int]] = [Counter() for _ in bins]
    for number, left in counts:
        item = items[number]
        for at in order:
            size = item.sizes.get(bins[at].kind)
            if not size or size[-1] > rooms[at][-1] or size[0] > rooms[at][0]:
                continue  # the commonest ways not to fit, and quicker to see
            # What its own limit leaves of the last dimension's room, here and for later items.
            room = [*rooms[at][:-1], min(rooms[at][-1], item.max_neighbour_load - crowds[at])]
            if taken := min(left, _how_many(size, room)):
                crowds[at] += taken * size[-1]
                contents[at][number] += taken
                left -= taken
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
    # No crowd passes the limit of any item in it, so their shares of their limits add up to 1.
    shares = sum(item.number * _share_of_limit(item) for item in items)
    return max(least, math.ceil(shares - 1e-9) - sum(one.in_use for one in bins))


def _share_of_limit(item: Item) -> float:
    return min(size[-1] for size in item.sizes.values()) / max(1, item.max_neighbour_load)


def _solve(
    items: Sequence[Item], bins: Sequence[Bin], usable: Sequence[int], most_new: int, limit_s: float
) -> tuple[list[Counter[int]] | None, bool]:
    """The best packing within `most_new`, and whether it, or that there is none, is proven."""
    solver = exact_solver()
    solver.setOptionValue("time_limit", limit_s)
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
