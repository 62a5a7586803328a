"""The profilers of PyTorch and JAX, in a process that records itself.

CUPTI serves one client. The tracer sees another begin only if it was preloaded, which it is not
under `gpuyard.record`. So the calls with which those profilers begin are wrapped for the block.
"""

import os
import sys
from collections.abc import Callable
from functools import wraps
from types import ModuleType

_BEGINNINGS = {
    "torch.autograd.profiler": "_prepare_profiler",
    "jaxlib._profiler": "ProfilerSession",
}


def running_profiler() -> str | None:
    """`PyTorch` or `JAX`."""
    if getattr(sys.modules.get("torch.autograd.profiler"), "_is_profiler_enabled", False):
        return "PyTorch"
    state = getattr(sys.modules.get("jax._src.profiler"), "_profile_state", None)
    return "JAX" if getattr(state, "profile_session", None) else None


class ProfilerWatch:
    """Calls `step_aside` before a profiler begins, on that profiler's thread, until `close`."""

    def __init__(self, step_aside: Callable[[], None]) -> None:
        self._step_aside, self._pid = step_aside, os.getpid()
        self._wrapped: dict[tuple[ModuleType, str], Callable[..., object]] = {}

    def wrap_imported(self) -> None:
        """Call it again now and then, since the block may import more."""
        for module_name, name in _BEGINNINGS.items():
            module = sys.modules.get(module_name)
            if module and hasattr(module, name) and (module, name) not in self._wrapped:
                self._wrapped[module, name] = begin = getattr(module, name)
                setattr(module, name, self._after_stepping_aside(begin))

    def close(self) -> None:
        """Leave the modules as they were."""
        for (module, name), begin in self._wrapped.items():
            setattr(module, name, begin)

    def _after_stepping_aside(self, begin: Callable[..., object]) -> Callable[..., object]:
        @wraps(begin, updated=())
        def wrapped(*args: object, **keywords: object) -> object:
            if os.getpid() == self._pid:  # a forked child must not end its parent's tracing
                self._step_aside()
            return begin(*args, **keywords)

        return wrapped
