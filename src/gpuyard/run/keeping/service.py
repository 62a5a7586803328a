"""What a keeper is told of a job that runs as a service."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from gpuyard.model.service import Endpoint, Restart
from gpuyard.run.keeping.rules import Reason


class Outcome(NamedTuple):
    """How a service ended for good: its last exit code, and the `reason` if its keeper ended it."""

    code: int
    reason: Reason | None


class Service(NamedTuple):
    """Without a `log`, its output goes where ours does.

    The keeper gives the `definition` to the job's own user, and calls `on_end` before it lets the
    lease go.
    """

    restart: Restart
    endpoint: Endpoint | None = None
    log: Path | None = None
    definition: str = ""
    on_end: Callable[[Outcome], None] = lambda outcome: None
