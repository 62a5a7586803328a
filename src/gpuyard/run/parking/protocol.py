"""What a keeper and its job's processes say to each other. run/library/report.h has the same."""

import struct
from enum import IntEnum
from typing import Literal, NamedTuple

OUT_OF_MEMORY, WORKS = 2, 600  # two of the results, in the driver's numbers
ORDER = struct.Struct("QQ")  # a verb, and the new host memory that it may take
REPORT = struct.Struct("6I4Q")

# What other jobs ask of a keeper: `room` for as long as they like, or only a `turn`.
# A background job is asked to see whether it must give `way`.
Ask = Literal[b"room", b"turn", b"way"]


class Verb(IntEnum):
    """An order. LET_THROUGH has a parked process go on, slowly, in host memory.

    LEND and BORROW come with the files of pages, and get no answer.
    """

    PARK_IF_IDLE = 1
    PARK = 2
    WAKE = 3
    UNPIN = 4
    LET_THROUGH = 5
    PIN = 6
    LEND = 7
    BORROW = 8


class Report(NamedTuple):
    """A process as it is now. It is `closed` while it must ask to go on, and `waits` if it does.

    A lender `recalls` while it lacks memory that borrowers have.
    """

    is_answer: int = False
    result: int = 0
    busy: int = True
    closed: int = False
    waits: int = False
    obstacle: int = 0
    movable_bytes: int = 0
    unpinned_bytes: int = 0
    fixed_bytes: int = 0
    recalls: int = False


OBSTACLES = {
    1: "parking needs driver 555 or later",
    2: "its CUDA is newer than this gpuyard knows",
    3: "it uses several GPUs",
    4: "its CUDA context has failed",
    5: "its GPU shares the system's memory",
    6: "it uses managed memory",
    7: "it has a NIC or a disk open that can write to GPU memory (RDMA)",
}
IDLENESS_UNKNOWN = (1, 2, 3, 4)
