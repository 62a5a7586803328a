"""The file of `-o`. It grows as the job runs, so a kill leaves a recording that opens."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from gpuyard.formats.file_kinds import RECORDING
from gpuyard.host.files import create_like, require_replaceable
from gpuyard.host.lock import try_lock
from gpuyard.model.errors import BadInput
from gpuyard.model.tell import Tell
from gpuyard.profile.recording.records import Header, Point, Record, append
from gpuyard.profile.recording.traces import Trace


class Output:
    """Writes to `path`; or, while an earlier recording is there, to a file beside it.

    `failure` says why the recording is not whole. A failed write never stops the job.
    """

    def __init__(self, path: Path, cleanup: ExitStack, tell: Tell) -> None:
        self._path, self._tell, self._pid = path, tell, os.getpid()
        self._is_new = not path.exists()
        self._beside: Path | None = None
        self._has_samples = self._saw_job = False
        self.failure: str | None = None
        self._file = self._locked(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666))
        cleanup.callback(_close, self._file)
        if path.is_file() and path.stat().st_size:
            real = path.resolve()
            beside = real.with_name(f"{real.stem}.partial-{os.urandom(2).hex()}{real.suffix}")
            self._file, self._beside = self._locked(create_like(beside, real)), beside
            cleanup.callback(_close, self._file)
        cleanup.callback(self._tidy)

    def begin(self, header: Header) -> None:
        """Write the first line, so that a full disk is refused before the job starts."""
        try:
            append(self._file, [header])
        except OSError as error:
            raise _unwritable(self._path, error) from None

    def add(self, records: Sequence[Record]) -> None:
        """Write more lines."""
        points = [record for record in records if isinstance(record, Point)]
        self._has_samples |= bool(points)
        self._saw_job |= any(point.job_processes or point.gpu_util for point in points)
        self._saw_job |= any(isinstance(record, Trace) for record in records)
        if not self.failure:
            with self._noting_failure():
                append(self._file, records)

    def keep(self) -> None:
        """The run has a result, which takes the place of the earlier recording."""
        if self._beside and not self.failure:
            with self._noting_failure():
                os.fsync(self._file.fileno())
                self._beside.replace(self._path.resolve())
                self._beside = None

    def _locked(self, descriptor: int) -> BinaryIO:
        with suppress(OSError):  # a file system without locks
            if self._path.is_file() and not try_lock(descriptor):
                os.close(descriptor)
                raise BadInput(f"another run is writing {self._path}. Give -o another name.")
        return open(descriptor, "wb")

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.failure = f"{self._beside or self._path} is cut short: {error.strerror}."
            self._tell(f"warning: {self.failure}")

    def _tidy(self) -> None:
        if os.getpid() != self._pid:  # a forked child of a process that records itself
            return
        if self._beside and self._saw_job:
            self._tell(f"{self._path} is left as it was. This run is in {self._beside}.")
        elif self._beside:
            self._beside.unlink(missing_ok=True)
            self._tell(f"{self._path} is left as it was, since this run has no result.")
        elif self._is_new and not self._has_samples:
            self._path.resolve().unlink(missing_ok=True)
            self._tell(f"{self._path} was not written, since this run has no samples.")


@contextmanager
def recording_to(path: Path | None, tell: Tell) -> Iterator[Output | None]:
    """Refuses a file that is no recording, or that another run is writing."""
    if path is None:
        yield None
        return
    require_replaceable(path, RECORDING)
    if path.is_file() and os.path.samestat(path.stat(), os.fstat(1)):
        raise BadInput(f"the report would go into {path} too. Give -o a file of its own.")
    with ExitStack() as cleanup:
        try:
            output = Output(path, cleanup, tell)
        except OSError as error:
            raise _unwritable(path, error) from None
        yield output


def _unwritable(path: Path, error: OSError) -> BadInput:
    return BadInput(f"cannot write {path}: {error.strerror}. Give -o another place.")


def _close(file: BinaryIO) -> None:
    with suppress(OSError):  # a full disk has been reported
        file.close()
