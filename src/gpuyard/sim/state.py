"""What can change on a simulated node, and the file through which all commands share it."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
from msgspec import Struct

from gpuyard.model.errors import GpuyardError
from gpuyard.model.gpu_model import GpuModel
from gpuyard.sim.description import Description
from gpuyard.sim.loads import LOADS, Load, capped


class Refusal(Exception):
    """The simulated driver's answer other than success: one of NVML's codes."""

    def __init__(self, code: int) -> None:
        self.code = code


class SimCompute(Struct):
    """A compute instance, with its compute profile's id."""

    ci: int
    profile_id: int


class SimInstance(Struct):
    """A GPU instance."""

    gi: int
    profile_id: int
    start: int
    computes: list[SimCompute] = []
    hidden: bool = False


class SimGpu(Struct, kw_only=True):
    """A GPU."""

    index: int
    model: GpuModel
    uuid: str
    pci_bus_id: str
    mig: bool = False
    pending: bool = False
    lost: bool = False
    instances: list[SimInstance] = []


class SimJob(Struct, kw_only=True):
    """A process with a CUDA context. It puts the load `kind` on its device from `since`.

    An MPS client has its daemon's folder in `mps`, and `sm_share` of the SMs. One that `draws` has
    a graphics context instead.
    """

    pid: int
    gpu: int
    gi: int | None
    ci: int | None
    kind: str
    memory_bytes: int
    since: float
    mps: str | None = None
    sm_share: float = 1
    draws: bool = False

    @property
    def load(self) -> Load:
        """Its counters."""
        return capped(LOADS[self.kind], self.sm_share)


class SimXid(Struct, kw_only=True):
    """An Xid error on a GPU or its instance `gi`, and whether the GPU `was_reset` since."""

    gpu: int
    gi: int | None
    code: int
    was_reset: bool = False


class State(Struct, kw_only=True):
    """A simulated node. With `fail_in` at N, the Nth change from now fails."""

    description: Description
    gpus: list[SimGpu]
    jobs: list[SimJob] = []
    xids: list[SimXid] = []
    stopped_services: list[str] = []
    fail_in: int = 0


class Store:
    """The state file in a node's folder. Readers need no lock: it is replaced in one step."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.root = folder / "root"
        self._file = str(folder / "state.json")
        self._cached: tuple[tuple[int, int, int], State] | None = None

    def exists(self) -> bool:
        """Whether the node has been set up."""
        return os.path.exists(self._file)

    def read(self) -> State:
        """The state now. Do not change it; use `edit`."""
        stat = os.stat(self._file)
        stamp = (stat.st_ino, stat.st_mtime_ns, stat.st_size)
        if self._cached is None or self._cached[0] != stamp:
            self._cached = (stamp, self._load())
        return self._cached[1]

    @contextmanager
    def edit(self) -> Iterator[State]:
        """The state, under a lock. It is saved if the body ends without an error."""
        with self.locked():
            state = self._load()
            yield state
            self.save(state)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other writers out."""
        lock = os.open(self.folder, os.O_RDONLY)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield
        finally:
            os.close(lock)

    def save(self, state: State) -> None:
        """Replace the state. The caller holds the lock."""
        # File times are coarse and inodes get reused, so each save moves the time on by itself.
        before_ns = os.stat(self._file).st_mtime_ns if self.exists() else 0
        draft = self.folder / f"state.{os.getpid()}"
        draft.write_bytes(msgspec.json.encode(state))
        later_ns = max(before_ns + 1, draft.stat().st_mtime_ns)
        os.utime(draft, ns=(later_ns, later_ns))
        draft.replace(self._file)

    def _load(self) -> State:
        try:
            with open(self._file, "rb") as file:
                return msgspec.json.decode(file.read(), type=State)
        except msgspec.DecodeError as error:
            raise GpuyardError(
                f"the simulated node's state is damaged ({error}). Remove {self.folder}."
            ) from None
