"""The job that `batch` launches on each device: it starts runs, and says how they end.

Its standard output is a socket. It reads orders there in `marshal`'s form, and answers in JSON.
It is a script that imports next to nothing, since each device has one.

A run lasts until its shell and that shell's process group have gone. SIGTERM ends this process at
once, so a run that is cut short never counts as a success.
"""

import marshal
import os
import select
import signal
import time

_CHANNEL = 1
_MOST_MESSAGE_BYTES = 1 << 18
_GROUP_POLL_S, _LINGERS_AFTER_S = 0.05, 5.0  # what a shell leaves behind is no child of ours
_CANNOT_START = 126


class _Runner:
    def __init__(self) -> None:
        self._running: dict[int, tuple[int, float]] = {}
        self._exited: dict[int, dict[str, float]] = {}
        self._lingers_at: dict[int, float] = {}

    def serve(self) -> None:
        endings, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        while True:
            limit_s = _GROUP_POLL_S if self._exited else None
            ready = select.select([_CHANNEL, endings], [], [], limit_s)[0]
            if endings in ready:
                os.read(endings, 1 << 16)
            self._reap()
            if _CHANNEL in ready:
                if not (message := os.read(_CHANNEL, _MOST_MESSAGE_BYTES)):
                    return
                self._start(*marshal.loads(message))

    def _start(self, run: int, argv: list[bytes], log: str, env: dict[str, str | None]) -> None:
        every = {**os.environ, **env}
        try:
            pid = os.posix_spawn(
                argv[0],
                [os.path.basename(argv[0]), *argv[1:]],
                {name: value for name, value in every.items() if value is not None},
                file_actions=[
                    (os.POSIX_SPAWN_OPEN, 1, log, os.O_WRONLY | os.O_APPEND, 0),
                    (os.POSIX_SPAWN_DUP2, 1, 2),
                ],
                setpgroup=0,
                setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),  # which Python ignores
            )
        except OSError as error:
            os.write(_CHANNEL, f"a run cannot be started: {error.strerror}.".encode())
            _say("Ended", run=run, code=_CANNOT_START)
        else:
            self._running[pid] = run, time.monotonic()
            _say("Began", run=run, pid=pid)

    def _reap(self) -> None:
        while len(self._running) > len(self._exited):
            pid, status, used = os.wait4(-1, os.WNOHANG)
            if not pid:
                break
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
                _say("Ended", run=run, seconds=time.monotonic() - began, **self._exited.pop(pid))
            elif time.monotonic() >= self._lingers_at.get(pid, float("inf")):
                del self._lingers_at[pid]
                _say("Lingers", run=run, pid=pid)


def _say(kind: str, **numbers: float) -> None:
    fields = "".join(f', "{name}": {number}' for name, number in numbers.items())
    os.write(_CHANNEL, f'{{"type": "{kind}"{fields}}}'.encode())


def _has_members(group: int) -> bool:
    try:
        os.killpg(group, 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True


if __name__ == "__main__":
    _Runner().serve()
