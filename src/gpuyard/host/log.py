"""A private log of bounded size: a file, and the one before it."""

import os
import select
import threading
from contextlib import suppress
from pathlib import Path

from gpuyard.host.caller import caller_uid, with_callers_files
from gpuyard.host.files import PRIVATE
from gpuyard.model.units import MIB

FILE_BYTES = 4 * MIB
_CHUNK_BYTES = 1 << 16


def older(path: Path) -> Path:
    """Where the lines before those in `path` are."""
    return path.with_name(f"{path.name}.1")


def append(path: Path, data: bytes) -> None:
    """Opened each time, so that its user may remove it. A full file ends after a whole line."""
    with with_callers_files():
        with open(path, "ab", opener=lambda name, flags: os.open(name, flags, PRIVATE)) as file:
            if file.tell() + len(data) <= FILE_BYTES - _CHUNK_BYTES:
                file.write(data)
                return
            end = data.find(b"\n") + 1 or len(data)
            file.write(data[:end])
        path.replace(older(path))
    append(path, data[end:])


class LogPipe:
    """What a job writes to `sink` goes to the log. On a full disk it is lost, with no wait."""

    def __init__(self, path: Path) -> None:
        self.source, self.sink = os.pipe()
        self._path, self._lock, self._is_in_line = path, threading.Lock(), False
        os.set_blocking(self.source, False)
        os.fchown(self.sink, caller_uid(), -1)  # or under sudo the job could not open /dev/stdout

    def start(self) -> None:
        """In a thread, so that nothing else that this process waits for holds the job up."""
        threading.Thread(target=self._pump, daemon=True).start()

    def flush(self) -> None:
        """Take in what has been written so far."""
        with self._lock, suppress(OSError):
            data = os.read(self.source, _CHUNK_BYTES)
            self._is_in_line = not data.endswith(b"\n")
            append(self._path, data)

    def end_line(self) -> None:
        """Before a line that is not the job's."""
        self.flush()
        with self._lock, suppress(OSError):
            if self._is_in_line:
                self._is_in_line = False
                append(self._path, b"\n")

    def close(self) -> None:
        """Let go of it, in this process."""
        os.close(self.source)
        os.close(self.sink)

    def _pump(self) -> None:
        readable = select.poll()
        readable.register(self.source, select.POLLIN)
        while readable.poll():
            self.flush()
