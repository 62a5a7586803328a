"""`run`: a job in the foreground, from its request to its exit code; and its dry run."""

import os
import signal
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace

from gpuyard.driver.node import Node
from gpuyard.host.job import shell_code
from gpuyard.host.leases import read_leases, read_named_leases
from gpuyard.host.signals import STOPS, SignalRelay
from gpuyard.model.gpu import Gpu
from gpuyard.model.layout import name_gpus
from gpuyard.model.lease import Leases
from gpuyard.model.tell import Tell
from gpuyard.model.units import format_size
from gpuyard.run.acquire import choose_for, company_on, seen_by, state_for, turn_of
from gpuyard.run.admit import admitted, check_image, limits_for
from gpuyard.run.company import Company
from gpuyard.run.create import to_be_carved
from gpuyard.run.describe import describe
from gpuyard.run.job import Job
from gpuyard.run.launch import Handle, launch
from gpuyard.run.lending.allowed import lending_lines, require_lendable
from gpuyard.run.offers import offers_for
from gpuyard.run.parking.allowed import parking_for, parking_line
from gpuyard.run.request import Carved, Grant
from gpuyard.run.soft.daemon import Daemon, require_caps
from gpuyard.run.spec import LaunchSpec


def launch_job(
    node: Node, job: Job, tell: Tell, on_wait: Callable[[], None] = lambda: None
) -> list[Handle]:
    """Lease its devices, and say which. Each of its processes is then ready to start."""
    with admitted(node, job, tell, on_wait) as admissions:
        grants, ids = [one.grant for one in admissions], [one.lease.job for one in admissions]
        job = replace(job, terms=admissions[0].lease.terms)
        if grants[0].soft:
            require_caps(node, grants[0].device)
        specs = describe(node, job, grants, ids, tell)
        company = _company(node, grants[0], ids)
        for line in (*_of_sharing(grants[0], company), _running_on(node, grants)):
            tell(line)
        for line in lending_lines(grants[0], job.terms, company):
            tell(line)
        if admissions[0].parking:
            tell(parking_line(job, admissions[0].parking))
        pairs = zip(admissions, specs, strict=True)
        return [launch(node, *pair, tell, job.claims, service=job.service) for pair in pairs]


def run_to_end(node: Node, job: Job, tell: Tell, settled: Callable[[], None]) -> int:
    """The first exit code that is not 0. Raises KeyboardInterrupt if Ctrl-C has ended the job.

    `settled` is called once the job has started, or has a place in the queue.
    """
    handles = launch_job(node, job, tell, settled)

    def pass_on(number: int) -> None:
        for handle in handles:
            if job.service and number in STOPS:  # or it would be started again
                handle.stop()
            else:
                handle.signal(number)

    with SignalRelay(pass_on) as relay:
        with ExitStack() as undo:
            for handle in handles:
                undo.callback(handle.stop)
                handle.start()
            undo.pop_all()
        settled()
        relay.wait(lambda: [handle.wait(for_all=job.terms.detached) for handle in handles])
    code = next(filter(None, (handle.wait().code for handle in handles)), 0)
    if job.service and handles[0].wait().reason in ("stopped", "cancelled"):
        return 0
    if relay.ctrl_c.is_set() and code == shell_code(-signal.SIGINT):
        raise KeyboardInterrupt
    return code


def preview(node: Node, job: Job, tell: Tell) -> list[tuple[Grant, LaunchSpec]]:
    """What would start now. Nothing is leased, pulled or created."""
    return preview_on(node, job, node.gpus(), read_named_leases(node.host), tell)


def preview_on(
    node: Node, job: Job, gpus: Sequence[Gpu], held: Leases, tell: Tell
) -> list[tuple[Grant, LaunchSpec]]:
    """The same, if the node had these `gpus` and leases."""
    limits = limits_for(node, job)
    quota, (job, parking) = limits.gpus, parking_for(node, job, limits, tell)
    held = seen_by(job, held)
    if parking:
        tell(parking_line(job, parking))
    require_lendable(node, job)
    check_image(node, job, tell, pull=False)
    if isinstance(job.request, Carved):
        grants = [to_be_carved(gpus, job.request)]
    else:
        offers = offers_for(job.request, gpus, os.environ)
        state, turn = state_for(node, gpus, held, offers), turn_of(job, quota, held, None)
        grants, to_park = choose_for(node, job.request, offers, state, turn)
        for holder in to_park:
            tell(f"It would first park the idle job of {holder}")
        for holder in held.jobs(device for grant in grants for device in grant.devices):
            if holder.borrows and not (job.terms.lends or job.terms.background):
                tell(f"It would first park the job of {holder}")
    if grants[0].soft:
        require_caps(node, grants[0].device)
    company = _company(node, grants[0], ())
    for line in (*_of_sharing(grants[0], company), *lending_lines(grants[0], job.terms, company)):
        tell(line)
    return list(zip(grants, describe(node, job, grants, (), tell), strict=True))


def _company(node: Node, grant: Grant, ids: Sequence[str]) -> Company:
    """The others on its device. A job that has that to itself has none."""
    there = read_leases(node.host).holders(grant.device) if grant.caps else ()
    company = company_on(node, grant, [one for one in there if one.job not in ids])
    if grant.soft and company.holders:
        return company._replace(common_daemon=Daemon(node.host, grant.devices).is_common)
    return company


def _of_sharing(grant: Grant, company: Company) -> Iterable[str]:
    if unlisted := [one.gpu.index for one in grant.devices if one.gpu.lists_no_processes]:
        yield (
            f"warning: the driver lists no processes on {name_gpus(unlisted)}, so a job that "
            "gpuyard did not start may be there."
        )
    if grant.caps and not grant.background:
        yield from company.warnings(grant.caps, grant.soft)


def _running_on(node: Node, grants: Sequence[Grant]) -> str:
    where = "simulated device" if node.host.simulated else "device"
    where += " " + ", ".join(f"{d.label} ({d.name})" for grant in grants for d in grant.devices)
    if not ((grants[0].soft or grants[0].background) and (caps := grants[0].caps)):
        return f"Running on {where}."
    where += " in the background" * grants[0].background
    sms = f" and {caps.sms} of {grants[0].device.sm_count} SMs" if caps.sms else ""
    return f"Running on {where}, capped at {format_size(caps.memory_bytes)}{sms}."
