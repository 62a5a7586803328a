"""Checks of the numbers that a program passes to the library."""

import math
from numbers import Integral, Real
from typing import Any, cast

from gpuyard.model.errors import BadInput


def require_number(
    name: str, value: Any, least: float, most: float = math.inf, kind: type = Real
) -> None:
    """Raises, with the argument's `name`."""
    if not isinstance(value, kind) or not least <= float(cast(float, value)) <= most:
        whole = "whole number" if kind is Integral else "number"
        limits = f"of {least} or more" if most == math.inf else f"from {least} to {most}"
        raise BadInput(f"{name} must be a {whole} {limits}, not {value!r}.")


def require_sizing(max_slowdown: float, memory_bytes: int | None) -> None:
    """The arguments of a report."""
    require_number("max_slowdown", max_slowdown, 1)
    if memory_bytes is not None:
        require_number("memory_bytes", memory_bytes, 1, 2**60)
