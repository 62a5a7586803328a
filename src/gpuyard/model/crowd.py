"""How much company a job on a shared GPU bears. `fitting/crowding.py` works the figures out."""

from collections.abc import Iterable

from msgspec import Struct

UNIT = 100  # a neighbour that is always busy
ANY = 1000 * UNIT


class Crowd(Struct, frozen=True, array_like=True):
    """A job `adds` so much to its GPU's crowd, which with its own part must stay within `limit`.

    It draws `bandwidth`, in thousandths of the peak. The defaults are for a job of which nothing is
    known.
    """

    adds: int = UNIT
    limit: int = ANY
    bandwidth: int = 0


def crowd_left(jobs: Iterable[Crowd]) -> int:
    """How much more these could bear together. Below 0, one of them is slowed too much."""
    jobs = list(jobs)
    return min((job.limit for job in jobs), default=ANY) - sum(job.adds for job in jobs)
