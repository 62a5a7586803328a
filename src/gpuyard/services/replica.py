"""One replica: which it is, where the plan puts it, and how it starts."""

import os
import shutil
import socket
from collections.abc import Sequence
from dataclasses import replace
from hashlib import blake2b
from pathlib import Path

from msgspec import structs

from gpuyard.fitting.needs import Assignment
from gpuyard.fitting.workflow import FitInputs
from gpuyard.fitting.workload import Workload
from gpuyard.host.caller import caller_uid
from gpuyard.host.host import Host
from gpuyard.host.socket_names import bind
from gpuyard.model.caps import SmShare
from gpuyard.model.errors import BadInput, GpuyardError
from gpuyard.model.lease import Terms
from gpuyard.run.containers.image import Container
from gpuyard.run.job import Job
from gpuyard.run.request import Background, Exclusive, Request, Soft
from gpuyard.services.environment import Filling

Replica = Sequence[Assignment]  # one for each of its GPUs


def by_replica(assignments: Sequence[Assignment]) -> list[Replica]:
    """The assignments of each replica together."""
    replicas: dict[str, list[Assignment]] = {}
    for one in assignments:
        replicas.setdefault(one.name, []).append(one)
    return list(replicas.values())


def claim_replica(host: Host, terms: Terms) -> socket.socket | None:
    """The right to be this replica, which keepers inherit. None if another start has it."""
    name = f"{terms.project or ''}{terms.workload}"
    digest = blake2b(name.encode(errors="surrogatepass"), digest_size=8)
    return bind(host, f"replica/{caller_uid()}/{digest.hexdigest()}/{terms.replica}")


def claimed(host: Host, job: Job) -> Job | None:
    """A replica's job, with the right to be it; None if another start has that."""
    claim = claim_replica(host, job.terms)
    return replace(job, claims=(claim,)) if claim else None


def next_replica(host: Host, inputs: FitInputs, name: str) -> tuple[int, socket.socket]:
    """The first replica of a workload that neither runs nor is being started, and its claim."""
    workload = next((one for one in inputs.workloads if one.name == name), None)
    if workload is None:
        names = ", ".join(one.name for one in inputs.workloads[:10])
        raise BadInput(f"the file has no workload {name!r} with replicas. It has {names}.")
    for replica in range(workload.replicas):
        terms = Terms(project=inputs.project.id, workload=name, replica=replica)
        if (name, replica) not in inputs.replicas and (claim := claim_replica(host, terms)):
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


def placed(job: Job, replica: Replica, any_alike: bool = False) -> Job:
    """`job`, in its planned place and with what that promises it."""
    terms = structs.replace(job.terms, crowd=replica[0].crowd)
    return replace(job, request=request_for(replica, any_alike), terms=terms)


def container_of(workload: Workload, replica: int, folder: Path) -> Container | None:
    """A file is Apptainer's. Any other image is Docker's, or else Podman's."""
    if workload.image is None:
        return None
    filling = Filling(workload, replica, workload.port_of(replica), folder)
    image = filling.image
    if image.endswith(".sif") or (folder / image).is_file():
        if named := next((one for one in filling.volumes if not one.is_path), None):
            raise BadInput(f"{workload.name}: Apptainer has no named volumes. Write ./{named}.")
        binds = (word for volume in filling.volumes for word in ("--bind", str(volume)))
        return Container("apptainer", str(folder / image), (*binds, *filling.container_args))
    engine = "podman" if shutil.which("podman") and not shutil.which("docker") else "docker"
    flags = ["--publish", port] if (port := workload.published(replica)) else []
    flags += [word for volume in filling.volumes for word in ("--volume", str(volume))]
    return Container(engine, image, (*flags, *filling.container_args))


def require_command(workload: Workload) -> None:
    """Refuse a workload that says nothing of how it starts."""
    if not (workload.command or workload.image):
        raise BadInput(f"{workload.name} does not say how it starts. Give a command or an image.")


def require_startable(workload: Workload, folder: Path) -> None:
    """Refuse also one whose program, variables or volumes are not there."""
    require_command(workload)
    varies = workload.uses("{replica}") or workload.uses("{port}")
    for number in range(workload.replicas if varies else 1):
        filling = Filling(workload, number, workload.port_of(number), folder)
        for volume in filling.volumes:
            if volume.is_path and not os.path.exists(volume.source):  # Docker would make it, empty
                raise BadInput(
                    f"{workload.name}: its volume {volume.source} does not exist. Make it."
                )
        program, path = next(iter(filling.command), ""), filling.env.get("PATH")
        found = shutil.which(folder / program if "/" in program else program, path=path)
        if not (workload.image or found):
            advice = "Put commas between its words" if " " in program else "Give its full path"
            raise GpuyardError(
                f"{workload.name} cannot start: there is no program {program!r} to run. {advice}."
            )


def job_of(
    inputs: FitInputs, workload: Workload, number: int, sim: str | None, argv: Sequence[str] = ()
) -> Job:
    """How a replica starts, until it is `placed`. `argv` stands in for its command and folder."""
    filling = Filling(workload, number, workload.port_of(number), inputs.folder)
    return Job(
        argv=tuple(argv or filling.command),
        request=Background(least_bytes=workload.least_bytes)
        if workload.background
        else Exclusive(),
        env=filling.env,
        folder=None if argv else inputs.folder,
        container=container_of(workload, number, inputs.folder),
        terms=Terms(
            project=inputs.project.id, workload=workload.name, replica=number, lends=workload.lends
        ),
        park_after_s=workload.park_after_s,
        sim=sim,
    )
