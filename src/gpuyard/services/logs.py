"""Reading the logs of replicas, with each one's name before its lines."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from gpuyard.host.log import older

_MAX_LINE = _CHUNK = 1 << 16


class LogReader:
    """One log, from its beginning or from now on. It goes on across the change of files."""

    def __init__(self, path: Path, from_now: bool = False) -> None:
        self._path, self._rest = path, b""
        self._file = _opened(path if from_now else older(path))
        if from_now and self._file is not None:
            os.lseek(self._file, 0, os.SEEK_END)

    def lines(self) -> list[str] | None:
        """Some that are new; None if nothing is."""
        data = b"" if self._file is None else os.read(self._file, _CHUNK)
        if not data and not (data := self._from_next_file()):
            return None
        text = (self._rest + data).replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        *lines, self._rest = text.split(b"\n")
        if len(self._rest) > _MAX_LINE:
            lines, self._rest = [*lines, self._rest], b""
        return [line.decode(errors="replace") for line in lines]

    def all_lines(self) -> Iterator[str]:
        """All that are new."""
        while (lines := self.lines()) is not None:
            yield from lines

    def close(self) -> list[str]:
        """Gives a last line that lacks its end."""
        if self._file is not None:
            os.close(self._file)
        self._file = None
        return [self._rest.decode(errors="replace")] if self._rest else []

    def _from_next_file(self) -> bytes:
        with suppress(FileNotFoundError):
            if self._file is not None:
                if os.path.samestat(os.fstat(self._file), self._path.stat()):
                    return b""
                if last := os.read(self._file, _CHUNK):  # written just before the change
                    return last
                os.close(self._file)
            self._file = _opened(self._path)
        return b"" if self._file is None else os.read(self._file, _CHUNK)


def last_lines(path: Path, count: int | None) -> list[str]:
    """All, with no `count`."""
    reader = LogReader(path)
    return list(deque([*reader.all_lines(), *reader.close()], maxlen=count))


def prefixed(name: str, width: int, lines: Iterable[str]) -> str:
    """As `up` and `logs` show them."""
    return "".join(f"{name:<{width}} | {line}\n" for line in lines)


def _opened(path: Path) -> int | None:
    try:
        return os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        return None
