"""What a traced process and gpuyard say to each other. tracer/ has the same layouts."""

import struct
from enum import IntEnum

import numpy as np

ADDRESS = "GPUYARD_TRACE"
KIND, ORDER = struct.Struct("Q"), struct.Struct("i")
NAME, DEVICE, WINDOW = struct.Struct("Q"), struct.Struct("i16s"), struct.Struct("5Q")
OPERATION = np.dtype(
    [("start", "u8"), ("end", "u8"), ("name", "u8"), ("blocks", "u4"), ("device", "u4")]
)
MOST_MESSAGE_BYTES = 1 << 16


class Kind(IntEnum):
    """Of a message. A process whose CUPTI is `TAKEN` uses that itself.

    A window has `ENOUGH` at a few thousand operations.
    """

    OPERATIONS = 1
    NAME = 2
    DEVICE = 3
    WINDOW = 4
    FAILED = 5
    TAKEN = 6
    ENOUGH = 7
