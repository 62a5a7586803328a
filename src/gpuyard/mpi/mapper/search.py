"""The mapping with the least congestion that can be found: maximum first, then mean.

One node of up to 8 GPUs, with at most a rank on each, is solved exactly. Otherwise there are three
first guesses: the default order; one that merges the closest ranks in pairs, again and again, which
finds a grid's blocks; and one that grows groups. The best is annealed on the true link loads, and
then every node's order is solved exactly. The search is seeded and counts steps, not time, so one
installation always gives the same mapping.
"""

from collections.abc import Callable, Sequence

import numpy as np
from threadpoolctl import threadpool_limits

from gpuyard.mpi.mapper import exact
from gpuyard.mpi.mapper.congestion import Problem, is_better
from gpuyard.mpi.mapping import default_mapping, even_shares
from gpuyard.mpi.traffic import Ints

Progress = Callable[[str, float], None]

_QUENCH_HEAT, _ANNEAL_HEAT = 0.002, 0.05


def best_mapping(
    problem: Problem,
    default: Sequence[int],
    fill_nodes_freely: bool = False,
    progress: Progress = lambda stage, done: None,
) -> tuple[int, ...]:
    """A mapping that is never worse than `default`, and the same for the same input.

    It is the optimum for one node of up to 8 GPUs with a rank on each at most. Every node keeps
    its number of ranks, unless `fill_nodes_freely` lets ranks move to spare GPUs of other nodes.
    """
    start = np.array(default, np.intp)
    if not len(problem.traffic.src):
        return tuple(default)
    one_each = len(set(default)) == len(default)
    found = start
    # The products are small, and BLAS threads that spin on a busy machine make them crawl.
    with threadpool_limits(1):
        if problem.nodes > 1 or problem.fabric.gpus > exact.MAX_GPUS or not one_each:
            found = _search(problem, start, fill_nodes_freely and one_each, progress)
        progress("ordering each node", 0.9)
        found = exact.order_within_nodes(problem, found)
    better = is_better(problem.score(found), problem.score(start))
    return tuple(found.tolist()) if better else tuple(default)


def _search(problem: Problem, default: Ints, free: bool, progress: Progress) -> Ints:
    from gpuyard.mpi.mapper.anneal import Annealer
    from gpuyard.mpi.mapper.grouping import doubled, grown, heaviest, seated

    progress("partitioning", 0.0)
    graph = heaviest(problem.traffic)
    gpus, starts = problem.fabric.gpus, [default]
    layouts = [default]
    if free and len(default) < problem.nodes * gpus:
        layouts.append(np.array(default_mapping(even_shares(len(default), problem.nodes), gpus)))
    for layout in layouts:
        # On one node, the groups are the ranks that share a GPU.
        homes = layout // gpus if problem.nodes > 1 else layout
        sizes = np.unique(homes, return_counts=True)[1].tolist()
        starts.append(seated(grown(graph, sizes), layout))
        if all(size % 2 == 0 for size in sizes):
            starts.append(seated(doubled(graph, sizes), layout))
    annealer = Annealer(problem, graph, free)
    progress("comparing partitions", 0.2)
    tried = [annealer.refine(start, annealer.rounds // 6, _QUENCH_HEAT) for start in starts]
    refined = annealer.refine(
        _least(problem, tried),
        annealer.rounds,
        _ANNEAL_HEAT,
        lambda done: progress("refining", 0.3 + 0.6 * done),
    )
    return _least(problem, [*tried, refined])


def _least(problem: Problem, mappings: Sequence[Ints]) -> Ints:
    best = mappings[0]
    for mapping in mappings[1:]:
        if is_better(problem.score(mapping), problem.score(best)):
            best = mapping
    return best
