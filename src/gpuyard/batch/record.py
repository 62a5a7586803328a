"""A batch's folder: a log for each start of a run, and the record of those that have ended.

The record is JSON Lines: a header, and then a line for each run as it ends. It only grows.
"""

import os
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Annotated, BinaryIO

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from gpuyard.batch.lines import Line
from gpuyard.formats.stored import require_known_version
from gpuyard.host.files import PRIVATE
from gpuyard.host.lock import try_lock
from gpuyard.model.errors import BadInput, GpuyardError

VERSION = 1
_TYPE = "gpuyard-batch"
_TAIL_BYTES = 1 << 15


class _Header(Struct):
    type: str
    version: int
    host: str
    simulated: bool
    started: float


class Result(Struct, frozen=True, gc=False):
    """A run's end. `log` is the name of its last log, and `starts` counts the repeats too."""

    line: int
    command: str
    exit_code: int
    device: str
    seconds: float
    log: Annotated[str, Meta(pattern=r"\A[0-9.]+log\Z")]
    starts: int = 1


class Record:
    """Open, and locked against another batch. `earlier` are the successes that it had."""

    def __init__(self, folder: Path, file: BinaryIO, earlier: Sequence[Result]) -> None:
        self.folder, self.earlier, self._file = folder, earlier, file
        self._unwritten = b""

    @property
    def identity(self) -> str:
        """The same under any path."""
        status = os.fstat(self._file.fileno())
        return f"{status.st_dev:x}.{status.st_ino:x}"

    def add(self, entry: Struct) -> None:
        """Raises if it cannot be written. The next call then writes it first."""
        self._unwritten += msgspec.json.encode(entry) + b"\n"
        try:
            while self._unwritten:
                self._unwritten = self._unwritten[self._file.write(self._unwritten) :]
        except OSError as error:
            raise _unwritable(self.folder, error) from None

    def new_log(self, line: int) -> Path:
        """`0007.log`, and then `0007.2.log`. No log is ever replaced."""
        for start in count(1):
            path = self.folder / f"{line:04}{f'.{start}' * (start > 1)}.log"
            try:
                path.touch(exist_ok=False)
            except FileExistsError:
                continue
            except OSError as error:
                raise _unwritable(self.folder, error) from None
            return path
        raise AssertionError


def default_folder(file: str) -> Path:
    """`sweep.runs` for `jobs/sweep.txt`. A pipe has no name that would last."""
    return Path(f"{Path(file).stem if file != '-' and Path(file).is_file() else 'batch'}.runs")


@contextmanager
def open_record(folder: Path, resume: bool, host: str, simulated: bool) -> Iterator[Record]:
    """A new one, or with `resume` the one that is there. One with no run in it counts as none."""
    path, is_new = folder / "record.jsonl", not os.path.lexists(folder)
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)  # commands and logs may hold secrets
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, PRIVATE)
    except OSError as error:
        raise BadInput(f"cannot write {path}: {error.strerror}. Name a folder with -o.") from None
    with open(descriptor, "r+b", buffering=0) as file:
        if not try_lock(file):
            raise GpuyardError(f"another batch is using {folder}. Name another folder with -o.")
        header, results, whole_bytes = _read(path)
        if results and not resume:
            raise BadInput(
                f"{folder} has the record of an earlier batch. Add --resume to skip what has "
                "succeeded, or name another folder with -o."
            )
        if header and results and header.simulated != simulated:
            kind = "simulated" if header.simulated else "real"
            raise BadInput(f"the runs in {folder} were on a {kind} node. Name another with -o.")
        file.truncate(whole_bytes if results else 0)
        record = Record(folder, file, [one for one in results if one.exit_code == 0])
        if not results:
            record.add(_Header(_TYPE, VERSION, host, simulated, round(time.time(), 3)))
        try:
            yield record
        finally:
            with suppress(OSError):
                if is_new and os.listdir(folder) == [path.name]:  # no run has started
                    path.unlink()
                    folder.rmdir()


def already_done(lines: Sequence[Line], successes: Sequence[Result]) -> dict[int, Result]:
    """By line number. A run is known by its command, and each success stands for one line."""
    unmatched = defaultdict(list)
    for result in reversed(successes):
        unmatched[result.command].append(result)
    done = {}
    for line in lines:
        if same := unmatched.get(line.command):
            done[line.number] = replace(same.pop(), line=line.number, command=line.command)
    return done


def log_tail(path: Path) -> str:
    """Its end. A run may have removed it."""
    try:
        with open(path, "rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
            return file.read(_TAIL_BYTES).decode(errors="replace")
    except OSError:
        return ""


def _read(path: Path) -> tuple[_Header | None, list[Result], int]:
    """Also gives the size without a last line that a crash has cut short."""
    header, results, whole_bytes = None, [], 0
    with open(path, "rb") as file:
        for number, line in enumerate(file, 1):
            if header and not line.endswith(b"\n"):
                break
            whole_bytes += len(line)
            try:
                if header is None:
                    header = _read_header(line, path)
                elif line.strip():
                    results.append(msgspec.json.decode(line, type=Result))
            except (ValueError, RecursionError):
                raise BadInput(
                    f"line {number} of {path} is not as `batch` writes it. Mend or remove that "
                    "line, or name another folder with -o."
                ) from None
    return header, results, whole_bytes


def _read_header(line: bytes, path: Path) -> _Header:
    require_known_version(line, VERSION, path, "batch record")
    header = msgspec.json.decode(line, type=_Header)
    if header.type != _TYPE:
        raise ValueError(header.type)
    return header


def _unwritable(folder: Path, error: OSError) -> GpuyardError:
    return GpuyardError(f"cannot write in {folder}: {error.strerror}.")
