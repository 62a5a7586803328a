"""What the preloaded library counts of one run of `batch`. run/library/tally.c has the layout."""

import os
import struct
from pathlib import Path
from typing import NamedTuple

_FIELD = struct.Struct("Q")


class Counts(NamedTuple):
    """`largest_bytes` is of one allocation. `cap_bytes` is 0 until the run's cap is lowered.

    It would hold `asking_bytes` with an allocation that is under way, and `refused_bytes` with
    one that was refused, if that process has neither allocated nor launched since.
    """

    launches: int = 0
    peak_bytes: int = 0
    largest_bytes: int = 0
    asking_bytes: int = 0
    refused_bytes: int = 0
    cap_bytes: int = 0


class Tally:
    """The file in a run's folder. One that is missing reads as zeros."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / "tally"

    def make(self) -> None:
        """Before the run starts."""
        self.path.write_bytes(bytes(_FIELD.size * len(Counts._fields)))

    def read(self) -> Counts:
        """As they are now."""
        try:
            return Counts(*(value for (value,) in _FIELD.iter_unpack(self.path.read_bytes())))
        except FileNotFoundError:
            return Counts()

    def write(self, **values: int) -> None:
        """Change these alone, since the run changes the others."""
        try:
            with open(self.path, "r+b") as file:
                for name, value in values.items():
                    offset = _FIELD.size * Counts._fields.index(name)
                    os.pwrite(file.fileno(), _FIELD.pack(value), offset)
        except FileNotFoundError:
            return
