"""The simulated CUPTI: the real reader's loop, over counters that replay the jobs' loads."""

import fcntl
import json
import sys
from pathlib import Path

from gpuyard.metrics.sources.cupti_reader import CuptiError, answer_requests
from gpuyard.model.units import MIB
from gpuyard.sim import proc
from gpuyard.sim.loads import combined
from gpuyard.sim.state import Store

_HARDWARE_BUSY, _INSUFFICIENT_PRIVILEGES = 26, 35


class _SimCounters:
    """They have one owner, and need privilege."""

    def __init__(self, store: Store, uuid: str, wanted: list[str]) -> None:
        state = store.read()
        if not state.description.privileged:
            raise CuptiError("cuptiPmSamplingEnable", _INSUFFICIENT_PRIVILEGES)
        self._store, self._wanted = store, wanted
        self._gpu = next(gpu.index for gpu in state.gpus if gpu.uuid == uuid)
        self._owner = (store.folder / f"counters-{self._gpu}").open("w")
        try:
            fcntl.flock(self._owner, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CuptiError("cuptiPmSamplingEnable", _HARDWARE_BUSY) from None
        proc.add_self(store.root, [self._gpu])

    def drain(self) -> None:
        """There is no buffer."""

    def take(self) -> dict[str, float]:
        jobs = (job for job in self._store.read().jobs if job.gpu == self._gpu)
        load = combined([(j.load, 1.0) for j in jobs if proc.is_alive(self._store.root, j.pid)])
        values = {
            "sm_active": load.sm,
            "gr_active": load.graphics,
            "dram_active": load.dram,
            "tensor_active": load.tensor,
            "pcie_tx_bytes_s": load.pcie_tx * MIB,
            "pcie_rx_bytes_s": load.pcie_rx * MIB,
        }
        return {name: value for name, value in values.items() if name in self._wanted}

    def close(self) -> None:
        self._owner.close()


if __name__ == "__main__":
    order = json.loads(sys.argv[2])
    node = Store(Path(sys.argv[1]))
    answer_requests(order["uuids"], lambda uuid: _SimCounters(node, uuid, list(order["metrics"])))
