"""The folder in which a job's preloaded library finds its keeper, and its other processes.

    keeper   a socket, for run/library/agent.c
    usage    the memory that each process has, for run/library/budget.c

A container may run as any user, so all can write to both. The folder above keeps others out.
"""

import os
import shutil
import socket
from contextlib import ExitStack
from pathlib import Path

from gpuyard.host.caller import caller_uid
from gpuyard.host.lock import protected_from_tmpfiles
from gpuyard.model.errors import GpuyardError

JOB_FOLDER, PARKS = "GPUYARD_JOB_FOLDER", "GPUYARD_PARKS"
USAGE_COUNTS = 256  # of 8 bytes each


def new_job_folder() -> Path:
    """A name that nobody could have taken beforehand. It is short, as a socket's must be."""
    return Path(f"/tmp/gpuyard-job-{os.urandom(8).hex()}/job")


def make_usage_file(folder: Path) -> None:
    """With no memory counted."""
    (folder / "usage").write_bytes(bytes(8 * USAGE_COUNTS))


class JobFolder:
    """Made for the job's user."""

    def __init__(self, path: Path) -> None:
        self._private, self._open = path.parent, ExitStack()
        self.listener = self._open.enter_context(
            socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        )
        try:
            self._private.mkdir(0o700)
            path.mkdir()
            make_usage_file(path)
            self.listener.bind(str(path / "keeper"))
            for name, mode in ((".", 0o755), ("usage", 0o666), ("keeper", 0o666)):
                (path / name).chmod(mode)
            self._lock = self._open.enter_context(protected_from_tmpfiles(self._private))
            os.chown(self._private, caller_uid(), -1)
        except OSError as error:
            self.remove()
            raise GpuyardError(f"cannot make {path}: {error.strerror}. Free some room.") from None
        self.listener.listen(USAGE_COUNTS)
        self.listener.setblocking(False)

    @property
    def descriptors(self) -> list[int]:
        """What a keeper must keep open."""
        return [self.listener.fileno(), self._lock]

    def close(self) -> None:
        """Let go of it, in this process."""
        self._open.close()

    def remove(self) -> None:
        """Once the job has ended."""
        shutil.rmtree(self._private, ignore_errors=True)
