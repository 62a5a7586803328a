"""A background job's pages: one from the keeper of each job that it borrows from."""

import os
import socket
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from gpuyard.host.host import Host
from gpuyard.host.socket_names import connect
from gpuyard.model.lease import Holder
from gpuyard.run.lending.lender import BORROWED, page_address
from gpuyard.run.lending.page import MOST_LENDERS, is_page
from gpuyard.run.parking.agents import Agents
from gpuyard.run.parking.protocol import Verb

_ANSWER_S = 2.0


@dataclass
class _Loan:
    asked: float = field(default_factory=time.monotonic)
    connection: socket.socket | None = None
    file: int | None = None
    told_bytes: int = 0


class Pages:
    """It passes them on to the job's processes."""

    def __init__(self, host: Host, agents: Agents) -> None:
        self._host, self._agents = host, agents
        self._loans: dict[str | None, _Loan] = {}
        self._show()

    @property
    def sockets(self) -> list[socket.socket]:
        """To the lenders."""
        return [loan.connection for loan in self._loans.values() if loan.connection]

    @property
    def are_complete(self) -> bool:
        """Whether each lender has sent its own."""
        return all(loan.file is not None for loan in self._loans.values())

    def ask(self, lenders: Sequence[Holder]) -> Holder | None:
        """These, and no others. Gives one that should have answered by now, if there is one."""
        for job in self._loans.keys() - {lender.job for lender in lenders}:
            self._hang_up(self._loans.pop(job))
        silent, now = lenders[MOST_LENDERS:][:1], time.monotonic()
        for lender in lenders[:MOST_LENDERS]:
            loan = self._loans.setdefault(lender.job, _Loan())
            loan.connection = loan.connection or connect(self._host, page_address(lender.job))
            if lender.keeper is None:  # its job is yet to start
                loan.asked = now
            if loan.file is None and now > loan.asked + _ANSWER_S:
                silent = [lender]
        return silent[0] if silent else None

    def read(self, ready: Collection[int]) -> bool:
        """Take in the news on these descriptors. True if a lender's page has gone."""
        has_lost_one = False
        for loan in self._loans.values():
            if loan.connection and loan.connection.fileno() in ready:
                files: list[int] = []
                with suppress(OSError):
                    files = socket.recv_fds(loan.connection, 64, 1)[1]
                if files and loan.file is None and is_page(files[0]):
                    loan.file = files.pop()
                    self._show()
                else:
                    has_lost_one |= loan.file is not None
                    self._hang_up(loan)
                for file in files:
                    os.close(file)
        return has_lost_one

    def offer(self, borrowed_bytes: int) -> None:
        """Tell the lenders what they could take back."""
        for loan in self._loans.values():
            if loan.connection and loan.told_bytes != borrowed_bytes:
                with suppress(OSError):
                    loan.connection.send(BORROWED.pack(borrowed_bytes), socket.MSG_NOSIGNAL)
                    loan.told_bytes = borrowed_bytes

    def _hang_up(self, loan: _Loan) -> None:
        if loan.connection:
            loan.connection.close()
        loan.connection, loan.told_bytes = None, 0
        if (file := loan.file) is not None:
            loan.file, loan.asked = None, time.monotonic()
            self._show()
            os.close(file)

    def _show(self) -> None:
        files = [loan.file for loan in self._loans.values() if loan.file is not None]
        self._agents.show_pages(Verb.BORROW, files)
