"""Why a job cannot start now, and what it would wait for."""

from collections.abc import Sequence
from dataclasses import dataclass

from gpuyard.model.errors import GpuyardError
from gpuyard.model.gpu import Device
from gpuyard.model.lease import Holder, Waiter

Blocker = Holder | Waiter | None  # None gives no sign when it goes, as a process with no lease


@dataclass
class Busy(GpuyardError):
    """A waiter would keep later ones off `wanted`, and look again when one of `blockers` goes."""

    cause: str
    wanted: Sequence[Device] = ()
    blockers: Sequence[Blocker] = ()
    over_quota: bool = False
    advice: str = ""

    def __str__(self) -> str:
        return f"{self.cause}\n{self.advice}".rstrip()
