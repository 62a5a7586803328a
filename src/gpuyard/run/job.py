"""A job as its user describes it."""

import math
import socket
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from gpuyard.model.lease import Terms
from gpuyard.run.containers.image import Container
from gpuyard.run.keeping.service import Service
from gpuyard.run.request import Request

NEVER = math.inf  # as `park_after_s`: it is not parked, whatever the policy says


@dataclass(frozen=True, kw_only=True)
class Job:
    """A command, what it asks for, and how it is started. `env` is added to ours.

    The last `typed_words` of our own command line are the job's. Its keeper holds `claims` open.
    A `service` is started again when it fails. One that `passes_queue` starts where its file
    already is, and one that `inherits_room` in the very room that another has just left.
    """

    argv: tuple[str, ...]
    request: Request
    env: Mapping[str, str] = field(default_factory=dict)
    folder: Path | None = None
    container: Container | None = None
    wait_s: float = 0
    time_s: float | None = None
    park_after_s: float | None = None
    terms: Terms = field(default_factory=Terms)
    numbers: bool = False
    force: bool = False
    sim: str | None = None
    own_session: bool = False
    typed_words: int = 0
    claims: tuple[socket.socket, ...] = ()
    service: Service | None = None
    passes_queue: bool = False
    inherits_room: bool = False

    @property
    def engine(self) -> str | None:
        """Its container's engine."""
        return self.container.engine if self.container else None
