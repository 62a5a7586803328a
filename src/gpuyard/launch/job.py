"""Starting a user's job as if gpuyard were not there: same files, same signals, same exit code."""

import os
import pwd
import signal
import subprocess
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from gpuyard.model.errors import GpuyardError

_PASSED_ON = {
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
}
_FROM_KEYBOARD = {signal.SIGINT, signal.SIGQUIT}
_SI_KERNEL = 0x80


class CannotStart(GpuyardError):
    """The job's program is missing (127) or cannot be run (126), as a shell would say."""

    def __init__(self, program: str, error: OSError) -> None:
        super().__init__(f"cannot run {program}: {error.strerror}. Check its name and your PATH.")
        self.exit_code = 127 if isinstance(error, FileNotFoundError) else 126


def run_job(
    argv: Sequence[str],
    env: Mapping[str, str] | None = None,
    while_running: Callable[[int, threading.Event], None] | None = None,
    stdout: int | None = None,
) -> int:
    """Run `argv` to its end, from the main thread, and give its exit code as a shell would.

    `while_running` gets a thread, the job's pid, and an event that is set when the job ends.
    """
    try:
        job = subprocess.Popen(argv, stdout=stdout, close_fds=False, **as_caller(env))
    except OSError as error:
        raise CannotStart(argv[0], error) from None
    handlers = {
        number: signal.signal(number, lambda number, _: job.send_signal(number))
        for number in _PASSED_ON
        if signal.getsignal(number) is not signal.SIG_IGN  # as under nohup
    }
    awaited = {*handlers, signal.SIGCHLD}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    ended = threading.Event()
    watcher = threading.Thread(target=while_running, args=(job.pid, ended), daemon=True)
    watcher.start()
    try:
        while job.poll() is None:
            got = signal.sigtimedwait(awaited, 0.2)
            if got is None or got.si_signo == signal.SIGCHLD:
                continue
            # The terminal sends Ctrl-C to the job itself; a second one would cut its clean-up short.
            if not (got.si_code == _SI_KERNEL and got.si_signo in _FROM_KEYBOARD):
                job.send_signal(got.si_signo)
    finally:
        ended.set()
        watcher.join(10)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        for number, handler in handlers.items():
            signal.signal(number, handler)
    return job.returncode if job.returncode >= 0 else 128 - job.returncode


def as_caller(env: Mapping[str, str] | None = None) -> dict[str, Any]:
    """`Popen`'s arguments for `env`, which under sudo also drop back to the user who called it."""
    uid, gid = os.environ.get("SUDO_UID", ""), os.environ.get("SUDO_GID", "")
    if os.geteuid() != 0 or not (uid.isdigit() and gid.isdigit()) or int(uid) == 0:
        return {"env": env}
    environment = dict(os.environ if env is None else env)
    groups = [int(gid)]
    with suppress(KeyError):  # a user who is not in the database
        user = pwd.getpwuid(int(uid))
        environment |= {"HOME": user.pw_dir, "USER": user.pw_name, "LOGNAME": user.pw_name}
        groups = os.getgrouplist(user.pw_name, int(gid))
    return {"env": environment, "user": int(uid), "group": int(gid), "extra_groups": groups}
