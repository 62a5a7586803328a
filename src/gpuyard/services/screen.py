"""What `up` shows while it works. A reader that stalls holds up neither it nor a replica."""

import os
import sys
from collections import deque
from contextlib import suppress
from pathlib import Path

from gpuyard.host.descriptors import is_writable
from gpuyard.services.logs import LogReader, prefixed
from gpuyard.ui.terminal import plain

_STDOUT, _STDERR = 1, 2
# Of up to 4 bytes each, so many characters fit wherever `poll` says that there is room.
_PIPE_CHARACTERS, _TERMINAL_CHARACTERS = 1024, 64
_MOST_WRITES = 4096


class Screen:
    """Messages, and the logs that it follows. Names are padded to `width`."""

    def __init__(self, width: int) -> None:
        self._width = width
        self._readers: dict[str, LogReader] = {}
        self._pending: deque[tuple[int, str]] = deque()

    def follow(self, name: str, log: Path) -> None:
        """From now on."""
        self._readers[plain(name)] = LogReader(log, from_now=True)

    def tell(self, message: str) -> None:
        """After what the replicas have said by now."""
        if not self._pending:
            self._read()
        self._add(_STDERR, "".join(f"{plain(line)}\n" for line in message.split("\n")))
        self._write()

    def show(self) -> bool:
        """As much as can be written at once. True if there may be more."""
        has_news = not self._pending and self._read()
        return self._write() or (has_news and not self._pending)

    def close(self, waits: bool) -> None:
        """Show the rest; unless it `waits`, only as far as the reader takes it."""
        for name, reader in self._readers.items():
            lines = [*reader.all_lines(), *reader.close()]
            self._add(_STDOUT, prefixed(name, self._width, lines))
        self._readers.clear()
        while self._write(waits):
            pass

    def _read(self) -> bool:
        news = {name: reader.lines() for name, reader in self._readers.items()}
        self._add(_STDOUT, "".join(prefixed(name, self._width, news[name] or ()) for name in news))
        return any(lines is not None for lines in news.values())

    def _add(self, descriptor: int, text: str) -> None:
        self._pending += _pieces(descriptor, text)

    def _write(self, waits: bool = False) -> bool:
        """True if it has stopped only to let the caller go on."""
        for _ in range(_MOST_WRITES):
            if not self._pending or not (waits or is_writable(self._pending[0][0])):
                return False
            descriptor, text = self._pending.popleft()
            stream = sys.stdout if descriptor == _STDOUT else sys.stderr
            with suppress(OSError):  # nobody reads it, which is no reason to stop
                os.write(descriptor, text.encode(stream.encoding, errors="replace"))
        return True


def _pieces(descriptor: int, text: str) -> list[tuple[int, str]]:
    size = _TERMINAL_CHARACTERS if os.isatty(descriptor) else _PIPE_CHARACTERS
    return [(descriptor, text[at : at + size]) for at in range(0, len(text), size)]
