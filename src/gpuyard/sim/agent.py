"""`sim job`'s part in parking, lending and its job's cap, as the preloaded library plays it."""

import fcntl
import mmap
import os
import socket
import struct
import threading
import time
from contextlib import suppress
from typing import Protocol

from gpuyard.run.job_folder import JOB_FOLDER, PARKS, USAGE_COUNTS
from gpuyard.run.lending.page import MOST_LENDERS
from gpuyard.run.parking.protocol import ORDER, OUT_OF_MEMORY, REPORT, WORKS, Report, Verb
from gpuyard.sim.gate import Gate

_TICK_S = 0.1
_COUNT = struct.Struct("Q")
_KEPT_OPEN: list[mmap.mmap] = []


class Memory(Protocol):
    """A simulated process's."""

    movable_bytes: int

    def park(self) -> None:
        """Leave only the context on the device."""

    def hold(self, is_held: bool) -> None:
        """Do no work while it is."""

    def wake(self) -> bool:
        """False if the device has too little free."""


class Agent:
    """Outside a job with the library it does nothing."""

    def __init__(self) -> None:
        self._memory: Memory | None = None
        self._busy = self._waits = self._pinned = False
        self._open, self._has_room = threading.Event(), not os.environ.get(PARKS)
        self._lock = threading.RLock()
        self._keeper: socket.socket | None = None
        self._gate = Gate(lambda: self._busy and self._open.is_set())
        if folder := os.environ.get(JOB_FOLDER):
            self._address = f"{folder}/keeper"
            threading.Thread(target=self._serve, daemon=True).start()
        if self._has_room or not folder:
            self._open.set()

    def use_gpu(self, memory: Memory | None = None) -> None:
        """Wait until the job has its room, and no lender works. It works until `rest`."""
        if self._memory and self._gate.is_shut():
            self._memory.hold(True)
            while self._gate.is_shut():
                time.sleep(_TICK_S)
            self._memory.hold(False)
        with self._lock:
            self._memory = memory or self._memory
            self._busy, self._waits = True, not self._open.is_set()
            self._tell()
        self._open.wait()
        self._waits = False

    def rest(self) -> None:
        """It has no more work for now."""
        with self._lock:
            self._busy = False
            self._tell()

    def _tell(self, result: int | None = None) -> None:
        movable = self._memory.movable_bytes if self._memory else 0
        waits = self._waits and not self._open.is_set()
        report = Report(result is not None, result or 0, self._busy, not self._has_room, waits)
        report = report._replace(movable_bytes=movable, unpinned_bytes=movable * (not self._pinned))
        if self._keeper:
            with suppress(OSError):
                self._keeper.send(REPORT.pack(*report), socket.MSG_NOSIGNAL)

    def _serve(self) -> None:
        while True:
            with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as keeper:
                if not keeper.connect_ex(self._address):
                    self._listen(keeper)
                elif self._waits:
                    self._obey(Verb.WAKE)  # both keepers are gone
            self._keeper = None
            time.sleep(_TICK_S)

    def _listen(self, keeper: socket.socket) -> None:
        with self._lock:
            self._keeper = keeper
            self._tell()
        while (heard := socket.recv_fds(keeper, ORDER.size, MOST_LENDERS))[0]:
            verb, files = Verb(ORDER.unpack(heard[0])[0]), heard[1]
            if verb == Verb.LEND:
                self._gate.lend(files)
            elif verb == Verb.BORROW:
                self._gate.borrow(files)
            else:
                with self._lock:
                    self._tell(self._obey(verb))

    def _obey(self, verb: Verb) -> int:
        if verb == Verb.PARK_IF_IDLE and self._busy:
            return WORKS
        if verb in (Verb.PARK, Verb.PARK_IF_IDLE):
            self._open.clear()
            self._has_room, self._pinned = False, True
            if self._memory:
                self._memory.park()
        elif verb in (Verb.PIN, Verb.UNPIN):
            self._pinned = verb == Verb.PIN
        elif verb == Verb.WAKE and self._memory and not self._memory.wake():
            return OUT_OF_MEMORY
        else:
            self._has_room |= verb == Verb.WAKE
            self._open.set()
        return 0


def count_against_cap(memory_bytes: int) -> int:
    """Count this for as long as the process lives. Gives what the job's other processes have."""
    if not (folder := os.environ.get(JOB_FOLDER)):
        return 0
    file = os.open(f"{folder}/usage", os.O_RDWR)
    counts = mmap.mmap(file, 0)
    _KEPT_OPEN.append(counts)  # closing any descriptor of the file would end the lock

    def takes(number: int) -> bool:
        with suppress(OSError):
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, number)
            return True
        return False

    own = next(filter(takes, range(USAGE_COUNTS)))
    _COUNT.pack_into(counts, own * _COUNT.size, memory_bytes)
    others = 0
    for number, (count,) in enumerate(_COUNT.iter_unpack(counts[:])):
        if count and number != own:
            if takes(number):
                fcntl.lockf(file, fcntl.LOCK_UN, 1, number)
            else:
                others += count
    return others
