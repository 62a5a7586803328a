"""Entry points that every driver has and other tools ask for, but that are not modelled."""

from typing import Any

import pynvml

from gpuyard.sim.driver import Driver
from gpuyard.sim.state import Refusal


def _not_supported(driver: Driver, *args: Any) -> None:
    raise Refusal(pynvml.NVML_ERROR_NOT_SUPPORTED)


nvmlDeviceGetDisplayActive = _not_supported
nvmlDeviceGetDriverModel = _not_supported
nvmlDeviceGetFanSpeed = _not_supported
nvmlDeviceGetPerformanceState = _not_supported
