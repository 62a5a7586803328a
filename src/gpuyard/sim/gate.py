"""`sim job`'s side of the gate between lenders and background jobs, in steps of a tick."""

import mmap
import os
import threading
import time
from collections.abc import Callable, Sequence

from gpuyard.run.lending.page import HEAD, PAGE, SIGNS

_TICK_S = 0.05
_STANDS_STILL_S = 0.3
_TAKEN = HEAD.size // 4  # which word of a page counts the signs that are taken; they follow it


class Gate:
    """It closes the files that it is given."""

    def __init__(self, works: Callable[[], bool]) -> None:
        self._works, self._lends = works, False
        self._pages: list[mmap.mmap] = []
        self._seen: dict[tuple[int, int], tuple[int, float]] = {}

    def lend(self, files: Sequence[int]) -> None:
        """Show on this page when the process works."""
        pages = _mapped(files, mmap.ACCESS_WRITE)
        if pages and not self._lends:
            self._lends = True
            threading.Thread(target=self._show_work, args=pages, daemon=True).start()

    def borrow(self, files: Sequence[int]) -> None:
        """From the jobs with these pages, in place of any before."""
        self._pages = _mapped(files, mmap.ACCESS_READ)

    def is_shut(self) -> bool:
        """Whether a lender works. A sign that stands still is passed."""
        now, changes = time.monotonic(), []
        for number, page in enumerate(self._pages):
            for place, value in enumerate(PAGE.unpack(page)[-SIGNS - 2 : -2]):
                if value != self._seen.get((number, place), (0, 0))[0]:
                    self._seen[number, place] = value, now
                changes += [self._seen[number, place][1]] if value % 2 else []
        return any(now - changed < _STANDS_STILL_S for changed in changes)

    def _show_work(self, page: mmap.mmap) -> None:
        words = memoryview(page).cast("I")
        own = _TAKEN + 1 + words[_TAKEN] % SIGNS
        words[_TAKEN] += 1
        while True:
            if self._works() or words[own] % 2:
                words[own] = (words[own] | 1) + 1 + self._works()
            memoryview(page).cast("q")[-1] += round(1e9 * _TICK_S) * self._works()
            time.sleep(_TICK_S)


def _mapped(files: Sequence[int], access: int) -> list[mmap.mmap]:
    pages = [mmap.mmap(file, PAGE.size, access=access) for file in files]
    for file in files:
        os.close(file)
    return pages
