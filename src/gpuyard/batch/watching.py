"""The node's counters, open only while a run is measured."""

from contextlib import ExitStack

import pynvml

from gpuyard.driver.node import Node
from gpuyard.host.marker import change_under_way
from gpuyard.metrics.sampler import Observation, Sampler
from gpuyard.model.errors import GpuyardError


class DeviceWatch:
    """It must be closed before a fork."""

    def __init__(self, node: Node) -> None:
        self._node, self._open = node, ExitStack()
        self._sampler: Sampler | None = None

    def sample(self, wanted: bool) -> dict[str, Observation]:
        """By label, since the last call. Nothing at first, or while the driver fails."""
        try:
            if not wanted or change_under_way(self._node.host):
                self.close()
            elif self._sampler is None:
                self._sampler = self._open.enter_context(Sampler(self._node, may_lock=False))
            else:
                return {seen.device.label: seen for seen in self._sampler.sample().observations}
        except (GpuyardError, pynvml.NVMLError):
            self.close()
        return {}

    def close(self) -> None:
        """Let go of the driver too, which would block a change of MIG mode."""
        self._sampler = None
        self._open.close()
        self._node.release(keep_facts=True)
