"""From traffic and a node to a mapping, with what it gains."""

from collections import Counter
from collections.abc import Sequence
from datetime import datetime, timezone

import numpy as np
from msgspec import Struct

from gpuyard.formats.topo_matrix import format_matrix
from gpuyard.model.command import without_secrets
from gpuyard.model.errors import BadInput
from gpuyard.model.topology import Topology
from gpuyard.mpi.cache import read_mapping
from gpuyard.mpi.capture.join import CaptureSummary
from gpuyard.mpi.launch.job import MpiJob
from gpuyard.mpi.mapper.congestion import Problem
from gpuyard.mpi.mapper.exact import order_is_irrelevant
from gpuyard.mpi.mapper.links import build_fabric
from gpuyard.mpi.mapper.search import Progress, best_mapping
from gpuyard.mpi.mapping import LinkLoad, Mapping, Score, check_fits, default_mapping, even_shares
from gpuyard.mpi.traffic import Traffic
from gpuyard.mpi.verify import Timing

_BUSIEST = 5


class Tuning(Struct, kw_only=True):
    """The result of `tune`.

    `outcome` is `better`, `optimal` (nothing beats the default), `under-threshold`, `uniform`
    (order cannot matter), `no-traffic`, or `scored` (someone else's mapping). The improvements are
    ratios, as is `passed_over`: the gain that was under the threshold.
    """

    simulated: bool
    outcome: str
    mapping: tuple[int, ...]
    default: tuple[int, ...]
    nodes: int
    gpus_per_node: int
    before: Score
    after: Score
    max_improvement: float
    avg_improvement: float
    passed_over: float | None
    busiest_before: tuple[LinkLoad, ...]
    busiest_after: tuple[LinkLoad, ...]
    topology: str
    captured: CaptureSummary | None = None
    verified: Timing | None = None


def planned_default(ranks: int, gpus: int, nodes: int | None) -> tuple[tuple[int, ...], int]:
    """The default mapping and the node count, where no runner says how ranks fill nodes."""
    nodes = nodes or -(-ranks // gpus)
    if nodes > ranks:
        raise BadInput(f"--nodes {nodes} is more than the {ranks} ranks. Give fewer.")
    if ranks <= nodes * gpus:
        return tuple(range(ranks)), nodes
    return default_mapping(even_shares(ranks, nodes), gpus), nodes


def tune(
    traffic: Traffic,
    topology: Topology,
    default: tuple[int, ...],
    *,
    spare_nodes: int | None,
    simulated: bool,
    threshold: float = 0,
    theirs: str | None = None,
    progress: Progress = lambda stage, done: None,
) -> tuple[Tuning, Problem]:
    """The best mapping, or the score of the one in the file `theirs`.

    With `spare_nodes`, ranks may go to any GPU of that many nodes. Else each keeps its count.
    """
    gpus = len(topology.gpus)
    problem = Problem(traffic, build_fabric(topology), spare_nodes or max(default) // gpus + 1)
    one_each = len(set(default)) == len(default)
    alone = problem.nodes == 1 and (gpus == 1 or one_each)
    found, outcome = default, "optimal"
    if theirs:
        found, outcome = read_mapping(theirs)[0].mapping, "scored"
        check_fits(found, traffic.ranks, gpus, problem.nodes, theirs)
        _check_spread(found, default, theirs)
    elif not len(traffic.src):
        outcome = "no-traffic"
    elif alone and order_is_irrelevant(problem.fabric):
        outcome = "uniform"
    else:
        found = best_mapping(problem, default, spare_nodes is not None, progress)
    before, after = (problem.score(np.array(slots)) for slots in (default, found))
    max_gain = _gain(before.max_congestion, after.max_congestion)
    avg_gain = _gain(before.avg_congestion, after.avg_congestion)
    if found != default and not theirs:
        outcome = "better" if max(max_gain, avg_gain) >= threshold else "under-threshold"
    passed_over = None
    if outcome == "under-threshold":
        passed_over = max(max_gain, avg_gain)
        found, after, max_gain, avg_gain = default, before, 0.0, 0.0
    tuning = Tuning(
        simulated=simulated,
        outcome=outcome,
        mapping=found,
        default=default,
        nodes=problem.nodes,
        gpus_per_node=gpus,
        before=before,
        after=after,
        max_improvement=max_gain,
        avg_improvement=avg_gain,
        passed_over=passed_over,
        busiest_before=problem.busiest(np.array(default), _BUSIEST),
        busiest_after=problem.busiest(np.array(found), _BUSIEST),
        topology=format_matrix(topology),
    )
    return tuning, problem


def to_keep(tuning: Tuning, job: MpiJob | None) -> Mapping:
    """What the cache and `-o` hold."""
    return Mapping(
        mapping=tuning.mapping,
        topology=tuning.topology,
        command=without_secrets(job.command) if job else None,
        tuned_at=datetime.now(timezone.utc).isoformat(timespec="seconds"),
    )


def _gain(before: float, after: float) -> float:
    return round(1 - after / before, 9) + 0.0 if before else 0.0


def _check_spread(slots: Sequence[int], default: Sequence[int], source: str) -> None:
    """Ranks on one GPU load no link, so a mapping that crowds them would score well for nothing."""
    (slot, count), most = Counter(slots).most_common(1)[0], max(Counter(default).values())
    if count > most:
        raise BadInput(f"{source} puts {count} ranks on slot {slot}, where this job has {most}.")
