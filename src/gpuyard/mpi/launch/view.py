"""What `run --dry-run` shows of an MPI job."""

from collections.abc import Sequence

from gpuyard.model.cpus import format_cpus
from gpuyard.model.visible import VISIBLE
from gpuyard.mpi.launch.order import PlannedRank
from gpuyard.ui.terminal import aligned, or_dash, plain


def rank_lines(ranks: Sequence[PlannedRank]) -> list[str]:
    """Every rank's binding."""
    rows = [("RANK", "HOST", "GPU", VISIBLE, "CPUS", "NUMA", "NIC")]
    rows += [
        (
            str(rank.rank),
            rank.host or "-",
            str(rank.gpu),
            rank.env[VISIBLE],
            format_cpus(rank.cpus) or "-",
            or_dash(rank.numa),
            plain(rank.nic or "-"),
        )
        for rank in ranks
    ]
    return aligned(rows)
