"""Root runs nothing that another user can write."""

import os
import stat
from pathlib import Path

from gpuyard.model.errors import BadInput


def require_trusted(path: str | Path, why: str) -> None:
    """As root, refuse a file that another user could rewrite, or swap by way of a folder above it.

    `why` completes "… would be", as in "run as a hook".
    """
    if os.geteuid() != 0:
        return
    given = Path(path).absolute()
    real = given.resolve()
    for part in (real, *real.parents, *given.parents):
        try:
            status = part.stat()
        except OSError:
            continue  # what is absent can be made only by those who may write the folder above
        # In a sticky folder such as /tmp, nobody can replace what root owns.
        sticky = status.st_mode & stat.S_ISVTX and part != real and real.exists()
        group = stat.S_IWGRP if status.st_gid else 0
        if status.st_uid or (status.st_mode & (group | stat.S_IWOTH) and not sticky):
            raise BadInput(
                f"{path} would be {why} as root, but another user can write {part}.\n"
                f"Move it to a place of root's, or run `chown root {part}; chmod go-w {part}`."
            )
