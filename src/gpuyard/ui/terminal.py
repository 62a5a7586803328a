"""Writing to the terminal: results on stdout, messages on stderr, users' text kept as text."""

import math
import os
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from rich.console import Console, RenderableType

    from gpuyard.host.host import Host

# C0 and C1 controls, and the marks that reorder text.
_CONTROLS = (*range(0x20), *range(0x7F, 0xA0), *range(0x202A, 0x202F), *range(0x2066, 0x206A))
_VISIBLE = {code: repr(chr(code))[1:-1] for code in _CONTROLS}


def plain(text: str) -> str:
    """One line in which escape codes and other controls are spelled out, not obeyed."""
    return text.translate(_VISIBLE)


def say(message: str) -> None:
    """Progress, a warning or an error, on stderr. A log that cannot be written stops nothing."""
    with suppress(OSError):
        print("\n".join(map(plain, message.split("\n"))), file=sys.stderr, flush=True)


def console(stderr: bool = False) -> "Console":
    """A console that never reads markup or emoji codes in a string. Style with `rich.text.Text`."""
    from rich.console import Console

    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def show(*parts: "RenderableType", stderr: bool = False) -> None:
    """A result: tables and text, coloured only on a terminal."""
    out = console(stderr)
    with out.capture() as captured:
        for part in parts:
            out.print(part, crop=False)  # a figure without its last digits is a wrong one
    out.file.write("".join(f"{line.rstrip(' ')}\n" for line in captured.get().split("\n")[:-1]))
    out.file.flush()


def show_json(value: object) -> None:
    """A result as indented JSON. A byte of an argument that is not UTF-8 becomes `\\udcXX`."""
    import json

    import msgspec

    print(json.dumps(_finite(msgspec.to_builtins(value)), indent=2))


def _finite(value: object) -> object:
    """JSON has no NaN or infinity: they are unknown."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def host_label(host: "Host") -> str:
    """`gpu-07 (real)` or `dgx-h100 (simulated)`."""
    return f"{plain(host.name)} ({'simulated' if host.simulated else 'real'})"


def show_lines(lines: Iterable[str]) -> None:
    """A result laid out by hand, with `click.style`. Its colour too is only for a terminal."""
    click.echo("\n".join(lines), color=False if os.environ.get("NO_COLOR") else None)


def or_dash(number: int | None) -> str:
    """A table's cell for a number that may be absent."""
    return "-" if number is None else str(number)


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """Columns that are never wrapped or cut, however narrow the terminal."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
