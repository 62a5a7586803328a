"""The one way to start a job: under a keeper, which the handle hears from and speaks to."""

import os
import signal
import socket
from collections.abc import Callable, Collection
from contextlib import ExitStack, closing, suppress
from functools import partial

import psutil

from gpuyard.driver.node import Node
from gpuyard.host.descriptors import drop_private
from gpuyard.host.ending import signal_processes
from gpuyard.host.host import Host
from gpuyard.host.job import CannotStart, shell_code
from gpuyard.host.process_tree import process_of
from gpuyard.model.errors import GpuyardError
from gpuyard.model.tell import Tell
from gpuyard.run.admit import Admission
from gpuyard.run.create import remove_carved
from gpuyard.run.job_folder import JobFolder
from gpuyard.run.keeping.channel import START, STOP, Exited, Started, receive, send
from gpuyard.run.keeping.keeper import Keeper
from gpuyard.run.keeping.observer import Observer
from gpuyard.run.keeping.restarter import Restarter
from gpuyard.run.keeping.rules import Rules
from gpuyard.run.keeping.service import Service
from gpuyard.run.lending.borrower import Borrower
from gpuyard.run.lending.lender import Lender
from gpuyard.run.lending.page import Page
from gpuyard.run.parking.agents import Agents
from gpuyard.run.parking.parker import Parker
from gpuyard.run.soft.daemon import Daemon
from gpuyard.run.spec import LaunchSpec


class Handle:
    """A launched job. It has `exited` once its first process has, and `ended` once all is over."""

    def __init__(
        self, host: Host, program: str, channel: socket.socket, deputy: int, tell: Tell
    ) -> None:
        self.exited: Exited | None = None
        self.ended = False
        self._host, self._program, self._channel = host, program, channel
        self._deputy, self._tell = deputy, tell
        self._started: Started | None = None
        self._process: list[psutil.Process] = []

    def start(self, output: int | None = None) -> int:
        """Give the job's pid. With `output`, it writes there and has no input."""
        with suppress(OSError):
            socket.send_fds(self._channel, [START], [] if output is None else [output])
        while not (self.ended or (self._started and self._started.pid)):
            self.read()
        if self._started is None:
            raise GpuyardError("the job's keeper was killed as it started. Try again.")
        if errno := self._started.errno:
            raise CannotStart(self._program, OSError(errno, os.strerror(errno)))
        self._process = process_of(self._started.pid)
        return self._started.pid

    def fileno(self) -> int:
        """Readable when `read` would not block."""
        return self._channel.fileno()

    def read(self) -> None:
        """Take in the next event."""
        event = receive(self._channel)
        if isinstance(event, Started):
            self._started = event
        elif isinstance(event, Exited):
            self.exited = event
        elif isinstance(event, str):
            self._tell(event)
        elif event is None:  # with no word, both keepers were killed, and the status is lost
            self.exited, self.ended = self.exited or Exited(shell_code(-signal.SIGKILL)), True
            self._channel.close()
            with suppress(ChildProcessError):
                os.waitpid(self._deputy, 0)

    def wait_for_exit(self) -> None:
        """Until its first process has gone."""
        while not self.exited:
            self.read()

    def wait(self, for_all: bool = False) -> Exited:
        """Until its devices are free; or, unless `for_all`, until it goes on in the background."""
        while not (self.exited and (self.ended or (self.exited.outlived and not for_all))):
            self.read()
        return self.exited

    def signal(self, number: int) -> None:
        """To its first process."""
        signal_processes(self._host, self._process, number)

    def stop(self) -> None:
        """Have all of it ended: SIGTERM, the grace, then SIGKILL."""
        with suppress(OSError):
            self._channel.send(STOP)


def launch(
    node: Node,
    admission: Admission,
    spec: LaunchSpec,
    tell: Tell,
    claims: Collection[socket.socket] = (),
    afterwards: Callable[[], None] | None = None,
    tied: bool = False,
    service: Service | None = None,
) -> Handle:
    """Fork the job's keeper, which waits for `start`. Do so before starting any thread.

    The keeper takes the lease over, keeps `claims` open, and calls `afterwards` at the end. A
    `tied` job ends if this process does, which also keeps the lease, for another job after it.
    """
    grant, lease, limits, deadline, parking = admission
    daemon = Daemon(node.host, grant.devices) if grant.soft else None
    rules = Rules(limits, deadline, grant.caps if grant.soft else None, grant.device.label)
    pipes, mark = daemon.pipes if daemon else None, lease.job if spec.engine else None
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    node.release(keep_facts=True)  # a connection to the driver does not survive a fork
    with theirs, ExitStack() as ours_alone, ExitStack() as tidying:
        kept_open = [one.fileno() for one in (theirs, *lease.sockets, *claims)]
        agents = parker = lender = restarter = None
        if service:
            restarter = ours_alone.enter_context(closing(Restarter(service, spec, lease)))
            kept_open += restarter.descriptors
        if spec.job_folder:
            folder = ours_alone.enter_context(closing(JobFolder(spec.job_folder)))
            tidying.callback(folder.remove)
            kept_open += folder.descriptors
            agents = Agents(folder.listener)
        observer = Observer(node, grant, lease, pipes, mark, agents, bool(limits.idle_s))
        if agents and parking:
            borrower = None
            if grant.background:
                borrower = Borrower(node.host, lease, grant, agents, observer.device)
            parker = Parker(node, lease, grant, limits, parking, agents, observer.count, borrower)
        if agents and lease.terms.lends:
            page = ours_alone.enter_context(closing(Page()))
            kept_open += (page.to_write, page.to_read)
            lender = Lender(node.host, lease, grant, agents, page)
        if afterwards:
            tidying.callback(afterwards)
        if daemon:
            tidying.callback(daemon.await_end)
        with ExitStack() as joined:
            locks = joined.enter_context(daemon.joined()) if daemon else ()
            observer.know_servers(daemon.servers if daemon else ())
            if not (deputy := os.fork()):
                try:
                    drop_private([*locks, *kept_open])
                    if grant.carved:
                        tidying.callback(remove_carved, node, partial(send, theirs))
                    tidying.push(joined)
                    keeper = Keeper(
                        node.host,
                        spec,
                        lease,
                        rules,
                        observer,
                        theirs,
                        tied,
                        agents,
                        parker,
                        lender,
                        restarter,
                    )
                    keeper.be_the_deputy()
                    for claim in claims:
                        claim.close()
                    tidying.close()
                except Exception as error:
                    send(theirs, f"warning: one of the job's keepers has failed: {error!r}")
                finally:
                    os._exit(1)  # after a fault in the keeper, its deputy takes over
        tidying.pop_all()
    if not tied:
        lease.release()
    return Handle(node.host, spec.argv[0], ours, deputy, tell)
