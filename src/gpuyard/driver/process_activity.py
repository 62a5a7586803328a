"""Which processes have had work on a whole GPU. The driver does not say this under MIG."""

from typing import Any

import pynvml

LAG_S = 2.0  # the driver's samples of processes are up to a second apart


def busy_shares(handle: Any, since: float) -> dict[int, float] | None:
    """By pid, the share of the time after the Unix time `since` in which its work ran.

    The driver keeps some seconds of samples, and lists only processes that were busy in them.
    None where it will not say.
    """
    try:
        samples = pynvml.nvmlDeviceGetProcessUtilization(handle, int(since * 1e6))
    except pynvml.NVMLError as error:
        return {} if error.value == pynvml.NVML_ERROR_NOT_FOUND else None
    shares: dict[int, float] = {}
    for sample in samples:
        busiest = max(sample.smUtil, sample.memUtil, sample.encUtil, sample.decUtil) / 100
        if sample.pid and busiest:
            shares[sample.pid] = max(busiest, shares.get(sample.pid, 0))
    return shares
