"""The job that `batch` launches on each device: it starts runs, and says how they end.

Its standard output is a socket, on which it also reads. It runs as a script with no packages, so
that it is small and forks quickly. A run lasts until its shell and that shell's process group have
gone. SIGTERM ends this process at once, so a run that is cut short never counts as a success.
"""

import ctypes
import json
import os
import re
import select
import shutil
import signal
import socket
import time
from typing import Any

_PR_SET_CHILD_SUBREAPER = 36
_MOST_MESSAGE_BYTES = 1 << 19
_LINGERS_AFTER_S = 5.0
_CANNOT_START = 126
_TEE = re.compile(r"\|&?\s*tee\s")


class _Runner:
    def __init__(self) -> None:
        self._channel = socket.socket(fileno=1)
        self._shell = shutil.which("bash") or "/bin/sh"
        self._running: dict[int, tuple[int, float]] = {}
        self._exited: dict[int, dict[str, Any]] = {}
        self._lingers_at: dict[int, float] = {}

    def serve(self) -> None:
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0)
        endings, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        while True:
            sources = [self._channel.fileno(), endings]
            ready = select.select(sources, [], [], _LINGERS_AFTER_S if self._exited else None)[0]
            if endings in ready:
                os.read(endings, 1 << 16)
            self._reap()
            if sources[0] in ready:
                if not (message := self._channel.recv(_MOST_MESSAGE_BYTES)):
                    return
                self._start(**json.loads(message))

    def _start(self, run: int, command: str, log: str, env: dict[str, str | None]) -> None:
        variables = {
            name: value for name, value in {**os.environ, **env}.items() if value is not None
        }
        shell = [os.path.basename(self._shell)]
        if shell == ["bash"] and _TEE.search(command):  # whose success would hide a failure
            shell += ["-o", "pipefail"]
        try:
            pid = os.posix_spawn(
                self._shell,
                [word.encode() for word in (*shell, "-c", "--", command)],
                variables,
                file_actions=[
                    (os.POSIX_SPAWN_OPEN, 1, log, os.O_WRONLY | os.O_APPEND, 0),
                    (os.POSIX_SPAWN_DUP2, 1, 2),
                ],
                setpgroup=0,
                setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),  # which Python ignores
            )
        except OSError as error:
            self._channel.send(f"a run cannot be started: {error.strerror}.".encode())
            self._say(type="Ended", run=run, code=_CANNOT_START)
        else:
            self._running[pid] = run, time.monotonic()
            self._say(type="Began", run=run, pid=pid)

    def _reap(self) -> None:
        while self._running:
            try:
                pid, status, used = os.wait4(-1, os.WNOHANG)
            except ChildProcessError:
                break
            if not pid:
                break
            if pid in self._running:
                code = os.waitstatus_to_exitcode(status)
                self._exited[pid] = {
                    "code": code if code >= 0 else 128 - code,
                    "cpu_s": used.ru_utime + used.ru_stime,
                    "host_bytes": 1024 * used.ru_maxrss,
                }
                self._lingers_at[pid] = time.monotonic() + _LINGERS_AFTER_S
        for pid in list(self._exited):
            run, began = self._running[pid]
            if not _has_members(pid):
                del self._running[pid]
                self._lingers_at.pop(pid, None)
                seconds = time.monotonic() - began
                self._say(type="Ended", run=run, seconds=seconds, **self._exited.pop(pid))
            elif time.monotonic() >= self._lingers_at.get(pid, float("inf")):
                del self._lingers_at[pid]
                self._say(type="Lingers", run=run, pid=pid)

    def _say(self, **event: Any) -> None:
        self._channel.send(json.dumps(event).encode())


def _has_members(group: int) -> bool:
    try:
        os.killpg(group, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    return True


if __name__ == "__main__":
    _Runner().serve()
