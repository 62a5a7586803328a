"""Starting one replica from a fork, so that `up` waits for nothing and keeps its own rights."""

import os
import signal
import socket
import time
from contextlib import suppress

from gpuyard.driver.node import Node
from gpuyard.host import log
from gpuyard.host.descriptors import drop_inherited
from gpuyard.host.process_tree import stand_apart
from gpuyard.model.errors import GpuyardError
from gpuyard.run.company import NO_CAP_ON_SMS
from gpuyard.run.fairness.busy import Busy
from gpuyard.run.job import Job
from gpuyard.run.keeping.channel import Exited, Started, receive, send
from gpuyard.run.start import launch_job
from gpuyard.services.records import Record, Records
from gpuyard.services.replica import claimed

_CLAIM_S = 1.0  # in which the keepers of one that has just ended let its name go
_TAKEN = Exited(0)


class Starter:
    """Once it `is_done`, the replica runs, or `is_taken` by another command, or has a `failure`.

    The lease names its `pid` as the starter. Its `warnings` are in the replica's log too.
    """

    def __init__(self, node: Node, job: Job, records: Records, record: Record) -> None:
        self.is_done = self.is_taken = False
        self.failure: str | None = "its starter was killed."
        self.warnings: list[str] = []
        self._channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        node.release(keep_facts=True)  # a connection to the driver does not survive a fork
        with theirs:
            self.pid = os.fork()
            if not self.pid:
                try:
                    _start(node, job, records, record, theirs)
                except Exception as error:
                    cause = error.cause if isinstance(error, Busy) else str(error)
                    send(
                        theirs, cause if isinstance(error, GpuyardError | OSError) else repr(error)
                    )
                finally:
                    os._exit(0)

    def fileno(self) -> int:
        """Readable when `read` would not block."""
        return self._channel.fileno()

    def read(self) -> None:
        """Take in the next event."""
        event = receive(self._channel)
        if isinstance(event, str) and event.startswith("warning: "):
            self.warnings.append(event)
        elif isinstance(event, str):
            self.failure = event
        elif event is None:
            self._end()
        else:
            self.failure, self.is_taken = None, event == _TAKEN

    def kill(self) -> None:
        """A replica that it has already launched runs on."""
        os.kill(self.pid, signal.SIGKILL)
        self._end()

    def _end(self) -> None:
        self.is_done = True
        self._channel.close()
        with suppress(ChildProcessError):
            os.waitpid(self.pid, 0)


def _start(node: Node, job: Job, records: Records, record: Record, parent: socket.socket) -> None:
    os.setsid()
    stand_apart()
    drop_inherited()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)

    def tell(text: str) -> None:
        if text == NO_CAP_ON_SMS:  # which the plan has said, in the file's words
            return
        with suppress(OSError):
            log.append(records.log_of(record.key), f"{text}\n".encode(errors="replace"))
        if text.startswith("warning: "):
            send(parent, text)

    deadline = time.monotonic() + _CLAIM_S
    while (ours := claimed(node.host, job)) is None:
        if time.monotonic() > deadline:
            send(parent, _TAKEN)
            return
        time.sleep(0.01)
    (handle,) = launch_job(node, ours, tell)
    records.write(record)
    send(parent, Started(handle.start()))
