"""Which devices a batch asks for, and launching its runner on one."""

import math
import os
import socket
import sys
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from gpuyard.driver.node import Node
from gpuyard.host.leases import read_leases
from gpuyard.host.memory import spare_memory
from gpuyard.model.caps import Caps, soft_capacity_bytes
from gpuyard.model.errors import GpuyardError
from gpuyard.model.gpu import Device
from gpuyard.model.lease import Holder, Terms
from gpuyard.model.tell import Tell
from gpuyard.model.units import GIB
from gpuyard.run.acquire import company_on
from gpuyard.run.admit import Admission, admitted, limits_for
from gpuyard.run.describe import describe
from gpuyard.run.job import Job
from gpuyard.run.job_folder import new_job_folder
from gpuyard.run.launch import Handle, launch
from gpuyard.run.lending.turns import spare_bytes
from gpuyard.run.offers import offers_for
from gpuyard.run.preload import preload_env
from gpuyard.run.request import Background, Exclusive, Grant, Request
from gpuyard.run.soft.daemon import require_mps

_RUNNER = (sys.executable, "-I", "-S", str(Path(__file__).with_name("runner.py")))
_LEAST_BORROWED_BYTES = 4 * GIB


class Leased(NamedTuple):
    """A device with a runner on it, which listens on `channel`. Closing `held` gives it back.

    The runs have `memory_bytes` between them, and their folders are in `folder`.
    """

    admission: Admission
    handle: Handle
    channel: socket.socket
    folder: Path
    cpus: tuple[int, ...]
    memory_bytes: int
    held: ExitStack


@dataclass
class Leaser:
    """Its keepers hold `claim` open. Runs that will never share a device do not `want_mps`."""

    node: Node
    background: bool
    want_mps: bool
    library: Path | None
    sim: str | None
    claim: socket.socket
    tell: Tell

    def devices(self) -> list[Device]:
        """All that it could have. It leaves MIG slices to others while whole GPUs would serve."""
        every = [o.device for o in offers_for(Exclusive(), self.node.gpus(), os.environ)]
        whole = [device for device in every if not device.instance]
        quota = limits_for(self.node, self._job(self._request(every, 0))).gpus
        return whole if whole and (quota is None or quota >= 1) else every

    def largest_bytes(self, devices: Sequence[Device]) -> int:
        """The most that one run could have."""
        largest = max(map(soft_capacity_bytes, devices))
        return min(largest, self._host_spare_bytes()) if self.background else largest

    def await_one(self, devices: Sequence[Device], least_bytes: int) -> Leased:
        """In the node's queue, for as long as that takes."""
        return self._lease(self._job(self._request(devices, least_bytes), math.inf), self.tell)

    def take_one(
        self,
        devices: Sequence[Device],
        ours: Collection[str],
        least_bytes: int,
        wanted_bytes: Callable[[Device, int], int],
    ) -> Leased | None:
        """One that is free now, if any. Of so many spare bytes, it borrows the `wanted_bytes`."""
        request: Request | None = self._request(devices, least_bytes)
        if self.background:
            request = self._to_borrow(ours, least_bytes, wanted_bytes)
        try:
            return self._lease(self._job(request), lambda _: None) if request else None
        except GpuyardError:  # a wait would say why
            return None
        finally:
            self.node.release(keep_facts=True)

    def _request(self, devices: Sequence[Device], least_bytes: int) -> Request:
        if self.background:
            smallest = min(_LEAST_BORROWED_BYTES, self.largest_bytes(devices))
            return Background(least_bytes=least_bytes or smallest)
        sizes = [d.memory_bytes or 0 for d in devices if soft_capacity_bytes(d) >= least_bytes]
        gpus = None if any(device.instance for device in devices) else 1
        return Exclusive(gpus=gpus, memory_bytes=min(sizes) if least_bytes and sizes else None)

    def _to_borrow(
        self, ours: Collection[str], least_bytes: int, wanted_bytes: Callable[[Device, int], int]
    ) -> Background | None:
        held, spare = read_leases(self.node.host), dict[Device, int]()
        for device in (one for one in self.devices() if one.label not in ours):
            company = company_on(self.node, Grant((device,), Caps(1)), held.holders(device))
            if not company.strays and all(one.lends or one.background for one in company.present):
                borrowed = sum(one.memory_bytes or 0 for one in company.holders if one.background)
                spare[device] = spare_bytes(company) - borrowed
        if not spare:
            return None
        device = max(spare, key=spare.__getitem__)
        # All of it is claimed on the host too, where others may want to park.
        on_host = self._host_spare_bytes() - sum(one.pinning_bytes for one in held.all_holders)
        size = wanted_bytes(device, min(spare[device], max(on_host // 2, least_bytes)))
        if size < (least_bytes or _LEAST_BORROWED_BYTES):
            return None
        return Background(least_bytes=size, named=device.label)

    def _host_spare_bytes(self) -> int:
        spare = spare_memory(self.node.host, [os.getpid()])
        return spare.bytes if spare else 0

    def _job(self, request: Request, wait_s: float = 0) -> Job:
        terms = Terms(batch=True)
        job = Job(argv=_RUNNER, request=request, env=preload_env(self.library), terms=terms)
        return replace(job, sim=self.sim, wait_s=wait_s, own_session=True)

    def _lease(self, job: Job, tell: Tell) -> Leased:
        with ExitStack() as held:
            (admission,) = held.enter_context(admitted(self.node, job, tell))
            job, grant = replace(job, terms=admission.lease.terms), admission.grant
            company = company_on(self.node, grant, self._others(admission))
            memory_bytes = grant.caps.memory_bytes if grant.caps else company.capacity_bytes(True)
            if self.want_mps and not grant.background and memory_bytes > 0:
                soft = admission._replace(grant=grant._replace(caps=Caps(memory_bytes), soft=True))
                try:
                    require_mps(self.node.host, grant.device)
                    return self._launch(job, soft, memory_bytes, held)
                except GpuyardError as error:
                    self.want_mps = False
                    cause = str(error).splitlines()[0].partition(", and without MPS")[0].rstrip(".")
                    self.tell(f"warning: {cause}. Without MPS, runs on one GPU only take turns.")
            return self._launch(job, admission, memory_bytes, held)

    def _others(self, admission: Admission) -> list[Holder]:
        there = read_leases(self.node.host, with_queue=False).holders(admission.grant.device)
        return [holder for holder in there if holder.job != admission.lease.job]

    def _launch(self, job: Job, admission: Admission, memory_bytes: int, held: ExitStack) -> Leased:
        (spec,) = describe(self.node, job, [admission.grant], [admission.lease.job], self.tell)
        folder = spec.job_folder or new_job_folder()
        spec = spec._replace(job_folder=folder)
        handle = launch(self.node, admission, spec, self.tell, [self.claim], tied=True)
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        held.enter_context(ours)
        with theirs:
            handle.start(theirs.fileno())
        return Leased(admission, handle, ours, folder, spec.cpus, memory_bytes, held.pop_all())
