"""Telling a notebook's user. The kernel's own stderr goes to its cell; the keeper's does not."""

import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path


def tell_cells(pids: Iterable[int], text: str) -> None:
    """Write to those that are Jupyter kernels of this user. Such a one reads its stderr's pipe."""
    for pid in pids:
        with suppress(OSError):
            process = Path(f"/proc/{pid}")
            is_kernel = b"ipykernel" in (process / "cmdline").read_bytes()
            is_pipe = stat.S_ISFIFO((process / "fd/2").stat().st_mode)
            if is_kernel and is_pipe and process.stat().st_uid == os.geteuid():
                with open(os.open(process / "fd/2", os.O_WRONLY | os.O_NONBLOCK), "wb", 0) as cell:
                    cell.write(text.encode(errors="replace"))
