"""Starting a user's job as if gpuyard were not there: same files, same signals, same exit code."""

import errno
import os
import shutil
import signal
import subprocess
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

from gpuyard.host.caller import as_caller
from gpuyard.host.signals import SignalRelay
from gpuyard.model.errors import GpuyardError

STDERR = 2  # where a job's output goes while stdout is kept for the result
_WATCHER_S = 30  # it may be ending the rest of the job

Watcher = Callable[[int, threading.Event], None]


class CannotStart(GpuyardError):
    """The job's program is missing (127) or cannot be run (126), as a shell would say."""

    def __init__(self, program: str, error: OSError) -> None:
        check = (
            "the interpreter in its #! line" if shutil.which(program) else "its name and your PATH"
        )
        super().__init__(f"cannot run {program}: {error.strerror}. Check {check}.")
        self.exit_code = 127 if isinstance(error, FileNotFoundError) else 126


def require_program(program: str, folder: Path | None, path: str | None) -> None:
    """Refuse a mistyped name now, not after a wait. `path` stands in for our PATH."""
    places = [""] if "/" in program else os.get_exec_path({"PATH": path} if path else None)
    for place in places:
        try:
            Path(folder or "", place, program).stat()
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError:  # under sudo, its user may see what root cannot
            pass
        return
    raise CannotStart(program, OSError(errno.ENOENT, os.strerror(errno.ENOENT)))


def run_job(
    argv: Sequence[str],
    env: Mapping[str, str] | None = None,
    watcher: Watcher | None = None,
    stdout: int | None = None,
    stderr: int | None = None,
    stdin: int | None = None,
    on_signal: Callable[[], None] = lambda: None,
) -> int:
    """Run `argv` to its end, from the main thread, and give its exit code as a shell would."""
    try:
        job = subprocess.Popen(
            argv, stdin=stdin, stdout=stdout, stderr=stderr, close_fds=False, **as_caller(env)
        )
    except OSError as error:
        raise CannotStart(argv[0], error) from None
    with SignalRelay(job.send_signal, first=on_signal) as relay, watched(job.pid, watcher):
        relay.wait(job.wait)
    return shell_code(job.returncode)


@contextmanager
def watched(pid: int, watcher: Watcher | None) -> Iterator[None]:
    """Give `watcher` a thread, a job's pid, and an event that is set when the body ends."""
    ended = threading.Event()
    thread = threading.Thread(target=watcher, args=(pid, ended), daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join(_WATCHER_S)


def shell_code(returncode: int) -> int:
    """An exit code as it is, and the signal N that `subprocess` gives as -N as 128 + N."""
    return returncode if returncode >= 0 else 128 - returncode


def replace_with(argv: Sequence[str], env: Mapping[str, str]) -> NoReturn:
    """Turn this process into the job."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python ignores, and exec would keep so
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(argv[0], list(argv), env)
    except OSError as error:
        raise CannotStart(argv[0], error) from None
