"""`run --detach`: going on in the background, past the end of the terminal, with a log."""

import os
import signal
import sys
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import NoReturn

from gpuyard.host.caller import as_caller
from gpuyard.host.job import shell_code
from gpuyard.host.process_tree import stand_apart
from gpuyard.host.processes import shown_command
from gpuyard.model.errors import BadInput
from gpuyard.model.tell import Tell

_MAX_COMMAND = 1000


def detach(argv: Sequence[str], tell: Tell) -> Callable[[], None]:
    """Fork. Only the background returns, with a function to call once the job runs or waits.

    Until then the foreground stays, so that a refusal is seen there, with its exit code.
    """
    earlier = {path.name for path in Path().glob("gpuyard-*.log")}
    reading, writing = os.pipe()
    sys.stdout.flush()
    if child := os.fork():
        os.close(writing)
        _stay_until_settled(child, reading, _log_of(child, earlier), tell)
    os.close(reading)
    os.setsid()
    stand_apart()
    _write_to(_log_of(os.getpid(), earlier), shown_command("\0".join(argv), _MAX_COMMAND))
    settled = False

    def cancelled(number: int, _: object) -> None:
        tell(f"gpuyard: the job was cancelled before it started, with exit code {128 + number}.")
        sys.exit(128 + number)

    signal.signal(signal.SIGTERM, cancelled)

    def settle() -> None:
        nonlocal settled
        if not settled:
            settled = True
            with suppress(BrokenPipeError):  # the terminal has gone already
                os.write(writing, b".")
            os.close(writing)

    return settle


def _stay_until_settled(child: int, news: int, log: Path, tell: Tell) -> NoReturn:
    try:
        settled = os.read(news, 1)
    except KeyboardInterrupt:
        tell(f"The job still starts, with its log in {log}. To end it: kill {child}")
        raise
    code = 0 if settled else shell_code(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    with suppress(FileNotFoundError):
        tell(log.read_text(errors="replace").partition("\n")[2].rstrip())
        if not settled:
            log.unlink()
    if settled:
        tell(f"Detached, with its log in {log}. To end it: gpuyard queue cancel {child}")
        print(child)
    sys.exit(code)


def _write_to(log: Path, command: str | None) -> None:
    try:
        output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o600)
        # Now, since a full disk would lose all of the job's output without a word.
        os.write(output, f"gpuyard: the job: {command or 'its image'}\n".encode(errors="replace"))
    except OSError as error:
        raise BadInput(f"cannot write {log}: {error.strerror}. Change to another folder.") from None
    os.fchown(output, as_caller().get("user", -1), as_caller().get("group", -1))
    for descriptor, source in enumerate((os.open(os.devnull, os.O_RDONLY), output, output)):
        os.dup2(source, descriptor)


def _log_of(pid: int, earlier: Collection[str]) -> Path:
    """Pids come round again, and an earlier job's log must stay."""
    names = (f"gpuyard-{pid}.log" if n == 1 else f"gpuyard-{pid}.{n}.log" for n in count(1))
    return Path(next(name for name in names if name not in earlier)).absolute()
