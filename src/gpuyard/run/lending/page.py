"""The page on which a lending job shows that it works. run/library/page.h has the same."""

import ctypes
import fcntl
import os
import struct

SIGNS = 32
MOST_LENDERS = 64  # of one job, as in run/library/borrowing.h
HEAD = struct.Struct("QI")  # the bytes lent, and how many borrowers there are
PAGE = struct.Struct(f"QII{SIGNS}Iqq")  # then the signs taken, the signs, and two times in ns
# Linux's numbers. Python's standalone builds, as uv installs, lack these and `os.memfd_create`.
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_GET_SEALS = 1033, 1034
_SEAL_SEAL, _SEAL_SHRINK, _SEAL_GROW = 1, 2, 4


class Page:
    """The job gets the file `to_write`, and borrowers `to_read`, with which they cannot write."""

    def __init__(self) -> None:
        flags = _MFD_CLOEXEC | _MFD_ALLOW_SEALING
        self.to_write: int = ctypes.CDLL(None).memfd_create(b"gpuyard-page", flags)
        os.ftruncate(self.to_write, PAGE.size)
        fcntl.fcntl(self.to_write, _F_ADD_SEALS, _SEAL_SEAL | _SEAL_SHRINK | _SEAL_GROW)
        self.to_read = os.open(f"/proc/self/fd/{self.to_write}", os.O_RDONLY)
        os.fchmod(self.to_write, 0)  # or whoever has one could open it anew through /proc

    def show(self, lent_bytes: int, borrowers: int) -> None:
        """Tell the job's processes."""
        os.pwrite(self.to_write, HEAD.pack(lent_bytes, borrowers), 0)

    def worked_s(self) -> float:
        """For how long the job has worked while it had borrowers."""
        return float(PAGE.unpack(os.pread(self.to_read, PAGE.size, 0))[-1] / 1e9)

    def close(self) -> None:
        """Let go of it, in this process."""
        os.close(self.to_write)
        os.close(self.to_read)


def is_page(file: int) -> bool:
    """Whether it is safe to map. Reading past the end of one that has shrunk would be fatal."""
    try:
        sealed = fcntl.fcntl(file, _F_GET_SEALS) & _SEAL_SHRINK
    except OSError:
        return False
    return bool(sealed) and os.fstat(file).st_size >= PAGE.size
