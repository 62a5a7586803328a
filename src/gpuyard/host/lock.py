"""The lock that keeps changes to a node from interleaving. Only root can open it."""

import fcntl
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from gpuyard.host.host import Host
from gpuyard.model.errors import GpuyardError

LIMIT_S = 600.0


def require_changeable(host: Host, change: str) -> None:
    """The gate, and root."""
    host.require_writable(change)
    if not host.privileged:
        raise GpuyardError(f"only root can {change}. Run this with sudo. Nothing was changed.")


@contextmanager
def change_lock(host: Host, tell: Callable[[str], None]) -> Iterator[None]:
    """Hold the lock while the body runs. The kernel frees it when its holder dies."""
    for folder in (host.run_dir, host.state_dir):
        if not folder.is_dir():
            folder.mkdir(parents=True, exist_ok=True)
            folder.chmod(0o755)  # monitors and `doctor` read here, whatever root's umask
    with open(os.open(host.run_dir / "lock", os.O_RDWR | os.O_CREAT, 0o600), "rb") as lock:
        deadline = time.monotonic() + LIMIT_S
        if not try_lock(lock):
            tell("waiting for another change to this node to end")
            while not try_lock(lock):
                if time.monotonic() > deadline:
                    raise GpuyardError(
                        f"another change has held {host.run_dir / 'lock'} for {LIMIT_S:g} s. "
                        "Nothing was changed. Try again once it has ended."
                    )
                time.sleep(0.05)
        yield


def try_lock(file: BinaryIO | int, kind: int = fcntl.LOCK_EX) -> bool:
    """Lock an open file, unless another's lock is in the way."""
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextmanager
def protected_from_tmpfiles(folder: Path) -> Iterator[int]:
    """systemd-tmpfiles empties /tmp of old files, but not a folder that is locked."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try_lock(descriptor, fcntl.LOCK_SH)
        yield descriptor
    finally:
        os.close(descriptor)
