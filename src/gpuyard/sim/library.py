"""The stand-in for libnvidia-ml: C entry points that fill ctypes structures and return codes."""

from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import pynvml

from gpuyard.sim.driver import Driver
from gpuyard.sim.state import Refusal, Store

_BEFORE_INIT = ("nvmlInitWithFlags", "nvmlErrorString")


class SimLibrary:
    """Every function in `calls/` that is named like an entry point is one.

    As with an older driver, asking for any other raises AttributeError.
    """

    def __init__(self, store: Store) -> None:
        self._driver = Driver(store)
        self._faults = store.read().description.faults
        self._calls = {
            name: call
            for module in sorted(Path(__file__).with_name("calls").glob("[a-z]*.py"))
            for name, call in vars(import_module(f"gpuyard.sim.calls.{module.stem}")).items()
            if name.startswith("nvml")
        }

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in self._calls:
            raise AttributeError(name)
        call, driver, fault = self._calls[name], self._driver, self._faults.get(name)

        def entry_point(*args: Any) -> Any:  # a plain function, since pynvml sets .restype on it
            if fault:
                return fault
            if not driver.connections and name not in _BEFORE_INIT:
                return pynvml.NVML_ERROR_UNINITIALIZED
            try:
                return call(driver, *args) or pynvml.NVML_SUCCESS
            except Refusal as refusal:
                return refusal.code

        return entry_point
