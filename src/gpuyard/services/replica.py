"""One replica: which it is, where the plan puts it, and how it starts."""

import os
import shutil
import socket
from collections.abc import Sequence
from dataclasses import replace
from hashlib import blake2b
from pathlib import Path

from gpuyard.fitting.needs import Assignment
from gpuyard.fitting.workflow import FitInputs
from gpuyard.fitting.workloads import Workload
from gpuyard.host.caller import caller_uid
from gpuyard.host.host import Host
from gpuyard.host.socket_names import bind
from gpuyard.model.caps import SmShare
from gpuyard.model.errors import BadInput, GpuyardError
from gpuyard.model.lease import Terms
from gpuyard.run.containers.image import Container
from gpuyard.run.job import Job
from gpuyard.run.request import Background, Exclusive, Request, Soft
from gpuyard.ui.terminal import plain

Replica = Sequence[Assignment]  # one for each of its GPUs


def by_replica(assignments: Sequence[Assignment]) -> list[Replica]:
    """The assignments of each replica together."""
    replicas: dict[str, list[Assignment]] = {}
    for one in assignments:
        replicas.setdefault(one.name, []).append(one)
    return list(replicas.values())


def claim_replica(host: Host, name: str, replica: int) -> socket.socket | None:
    """The right to be this replica, which keepers inherit. None if another start has it."""
    digest = blake2b(os.fsencode(name), digest_size=8).hexdigest()
    return bind(host, f"replica/{caller_uid()}/{digest}/{replica}")


def claimed(host: Host, job: Job) -> Job | None:
    """A replica's job, with the right to be it; None if another start has that."""
    claim = claim_replica(host, job.terms.workload or "", job.terms.replica or 0)
    return replace(job, claims=(claim,)) if claim else None


def name_of(job: Job) -> str:
    """Such as `chat/0`."""
    return plain(f"{job.terms.workload}/{job.terms.replica}")


def next_replica(host: Host, inputs: FitInputs, name: str) -> tuple[int, socket.socket]:
    """The first replica of a workload that neither runs nor is being started, and its claim."""
    workload = next((one for one in inputs.workloads if one.name == name), None)
    if workload is None:
        names = ", ".join(one.name for one in inputs.workloads[:10])
        raise BadInput(f"the file has no workload {name!r} with replicas. It has {names}.")
    running = {number for named, number in inputs.leased_replicas if named == name}
    for replica in range(workload.replicas):
        if replica not in running and (claim := claim_replica(host, name, replica)):
            return replica, claim
    raise GpuyardError(
        f"all {workload.replicas} replicas of {name} run already. Raise its replicas for more."
    )


def planned_place(inputs: FitInputs, name: str, soft: bool, headroom: float) -> Replica:
    """Where the replica `name`, such as `chat/0`, belongs."""
    if not soft:
        present = [one for one in inputs.on_present_layout(headroom) or () if one.name == name]
        if present and not present[0].wastes_a_gpu(headroom):
            return present
    return [one for one in inputs.fit(soft, headroom).assignments if one.name == name]


def request_for(replica: Replica, any_alike: bool = False) -> Request:
    """With `any_alike`, it takes any free slice of its profile, so two starts cannot collide."""
    first = replica[0]
    if first.slot.profile and (any_alike or not first.device):
        return Exclusive(profile=first.slot.profile.name)
    named = ",".join(one.device or str(one.gpu) for one in replica)
    if first.caps:
        sms = SmShare(first.caps.sms) if first.caps.sms else None
        return Soft(named=named, memory_bytes=first.caps.memory_bytes, sms=sms)
    if any_alike:
        return Exclusive(gpus=len(replica), memory_bytes=first.slot.memory_bytes)
    return Exclusive(named=named)


def background_request(workload: Workload) -> Request:
    """On whichever device has room when it starts."""
    return Background(least_bytes=workload.least_bytes)


def container_of(workload: Workload, replica: int, folder: Path) -> Container | None:
    """A file is Apptainer's. Any other image is Docker's, or else Podman's."""
    if workload.image is None:
        return None
    if workload.image.endswith(".sif") or (folder / workload.image).is_file():
        return Container("apptainer", str(folder / workload.image))
    engine = "podman" if shutil.which("podman") and not shutil.which("docker") else "docker"
    port = workload.published(replica)
    return Container(engine, workload.image, ("--publish", port) if port else ())


def require_command(workload: Workload) -> None:
    """Refuse a workload that says nothing of how it starts."""
    if not (workload.command or workload.image):
        raise BadInput(f"{workload.name} does not say how it starts. Give a command or an image.")


def require_startable(workload: Workload, folder: Path) -> None:
    """Refuse also one whose program is not there."""
    require_command(workload)
    program = workload.started_as(0, workload.port)[0][0] if workload.command else ""
    path = workload.env.get("PATH")
    if not workload.image and not shutil.which(
        folder / program if "/" in program else program, path=path
    ):
        advice = "Put commas between its words" if " " in program else "Give its full path"
        raise GpuyardError(
            f"{workload.name} cannot start: there is no program {program!r} to run. {advice}."
        )


def job_of(
    workload: Workload,
    number: int,
    request: Request,
    folder: Path,
    sim: str | None,
    argv: Sequence[str] = (),
) -> Job:
    """How a replica starts, from `folder`. `argv` stands in for its command, and runs from here."""
    command, env = workload.started_as(number, workload.port_of(number))
    return Job(
        argv=tuple(argv or command),
        request=request,
        env=env,
        folder=None if argv else folder,
        container=container_of(workload, number, folder),
        terms=Terms(workload=workload.name, replica=number, lends=workload.lends),
        park_after_s=workload.park_after_s,
        sim=sim,
    )
