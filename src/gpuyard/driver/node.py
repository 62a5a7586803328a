"""One machine: its host, and a connection to its driver that can be let go and taken up again."""

from typing import TYPE_CHECKING, Any

import pynvml

from gpuyard.driver.library import REAL, Library, select
from gpuyard.driver.nvml import or_none
from gpuyard.host.host import Host
from gpuyard.model.errors import NoDriver

if TYPE_CHECKING:
    from gpuyard.driver.inventory import Inventory
    from gpuyard.model.gpu import Gpu

_NO_DRIVER = {
    pynvml.NVML_ERROR_LIBRARY_NOT_FOUND: "no NVIDIA driver found: libnvidia-ml.so.1 is missing",
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: "no NVIDIA driver is running: its module is not loaded",
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: (
        "the NVIDIA driver and its library differ in version, as after an upgrade; reboot"
    ),
    pynvml.NVML_ERROR_NO_PERMISSION: "this user may not open the NVIDIA driver (/dev/nvidiactl)",
}


class Node:
    """A real or simulated machine. The driver is connected at the first question to it.

    `source` is the one source of activity to use on it, if not the best for each GPU.
    """

    def __init__(self, host: Host, library: Library = REAL) -> None:
        self.host, self.library = host, library
        self.source: str | None = None
        self._count: int | None = None  # of GPUs, while connected
        self._inventory: Inventory | None = None

    def gpus(self) -> "tuple[Gpu, ...]":
        """Every GPU with its instances and processes, read now."""
        return tuple(map(self.gpu, range(self._connect())))

    def gpu(self, index: int) -> "Gpu":
        """One of `gpus`."""
        from gpuyard.driver.inventory import Inventory  # late, for `status` to begin measuring

        self._connect()
        self._inventory = self._inventory or Inventory(self.host)
        return self._inventory.gpu(index)

    def handle(self, index: int) -> Any:
        """NVML's handle of a GPU, good until `release`."""
        self._connect()
        return pynvml.nvmlDeviceGetHandleByIndex(index)

    def handles(self) -> dict[int, Any]:
        """The handle of each GPU that has one, by index."""
        found = {index: or_none(self.handle, index) for index in range(self._connect())}
        return {index: handle for index, handle in found.items() if handle is not None}

    def driver_version(self) -> str | None:
        """Such as `580.178.04`."""
        self._connect()
        version: str | None = or_none(pynvml.nvmlSystemGetDriverVersion)
        return version

    def release(self, keep_facts: bool = False) -> None:
        """Let go of the driver. Any open client blocks a MIG mode change on Ampere.

        With `keep_facts`, what cannot change under a lease is not read again: a third of a look.
        """
        if self._count is not None:
            self._count, self._inventory = None, self._inventory if keep_facts else None
            select(self.library)
            or_none(pynvml.nvmlShutdown)  # a driver that fails here holds nothing worth a stop

    def abandon(self) -> None:
        """Forget a driver that hangs: letting go of it would hang too."""
        self._count = self._inventory = None

    def _connect(self) -> int:
        select(self.library)
        if self._count is None:
            try:
                pynvml.nvmlInit()
                self._count = int(pynvml.nvmlDeviceGetCount())
            except pynvml.NVMLError as error:
                problem = _NO_DRIVER.get(error.value) or f"the NVIDIA driver fails: {error}"
                raise NoDriver(
                    f"{problem}.\nTo try gpuyard without a GPU, use a simulated node: "
                    "gpuyard --sim dgx-h100 status, or gpuyard demo."
                ) from error
        return self._count
