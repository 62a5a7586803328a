"""Ending the job of a `try` that is killed, which would else run on with no lease and no end."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from gpuyard.host.ending import end_processes
from gpuyard.host.host import Host
from gpuyard.host.process_tree import marked


@contextmanager
def backstop(host: Host, job: str, grace_s: float) -> Iterator[None]:
    """If this process dies in the body, a fork of it ends the processes of `job`.

    The fork shares the lease and the MPS daemon's lock, so both last until then.
    """
    reading, writing = os.pipe()
    fork = os.fork()
    if fork == 0:
        try:
            os.setsid()
            os.close(writing)
            os.read(reading, 1)  # nothing is written: this returns when the parent has died
            end_processes(host, lambda: marked(job), grace_s)
        finally:
            os._exit(0)
    os.close(reading)
    try:
        yield
    finally:
        with suppress(OSError):  # where SIGCHLD is ignored, it leaves nothing to wait for
            os.kill(fork, signal.SIGKILL)
            os.waitpid(fork, 0)
        os.close(writing)
