"""`run --workload` and `run --replica`: starting one replica by itself."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace

from msgspec import structs

from gpuyard.driver.node import Node
from gpuyard.fitting.workflow import HEADROOM, FitInputs, read_inputs
from gpuyard.fitting.workloads import MAX_NAME
from gpuyard.host.caller import caller_uid
from gpuyard.host.host import Host
from gpuyard.host.leases import read_leases
from gpuyard.model.crowd import Crowd
from gpuyard.model.errors import BadInput, GpuyardError
from gpuyard.model.gpu import usable_devices
from gpuyard.model.lease import Terms
from gpuyard.model.service import LOOPBACK, Endpoint, Restart
from gpuyard.run.job import Job
from gpuyard.run.keeping.service import Service
from gpuyard.services.environment import replica_env
from gpuyard.services.replica import (
    Replica,
    claimed,
    job_of,
    next_replica,
    placed,
    planned_place,
    require_command,
)


def workload_job(
    node: Node, given: str, argv: Sequence[str], soft: bool, waits: bool, sim: str | None
) -> Job:
    """The next replica of `FILE:NAME`. `argv` stands in for its command."""
    splits = [(given[: colon.start()], given[colon.end() :]) for colon in re.finditer(":", given)]
    if not splits:
        raise BadInput(f"--workload {given!r} has no name. Write it like workloads.yaml:chat.")
    file, name = next((split for split in splits if os.path.isfile(split[0])), splits[-1])
    inputs = read_inputs(node, file)
    number, claim = next_replica(node.host, inputs, name)
    workload = next(one for one in inputs.workloads if one.name == name)
    if not argv:
        require_command(workload)
    job = replace(job_of(inputs, workload, number, sim, argv), claims=(claim,))
    if workload.background:
        return job
    replica = planned_place(inputs, f"{name}/{number}", soft, HEADROOM)
    if not waits:
        _require_slice(replica, inputs, file)
    return placed(job, replica, any_alike=True)


def _require_slice(replica: Replica, inputs: FitInputs, file: str) -> None:
    name, profile = replica[0].workload.name, replica[0].slot.profile
    free = {device.name for device in usable_devices(inputs.gpus) if not device.may_have_jobs}
    if profile and profile.name not in free:
        raise GpuyardError(
            f"the plan gives {name} a {profile.name} slice, and none is free. Make the slices with "
            f"`gpuyard fit {file} | sudo gpuyard mig apply -f -`; or add --soft, or --wait."
        )


def as_replica(host: Host, job: Job, given: str, project: str | None) -> Job:
    """`job`, under the name `NAME/N`. With no `project`, it counts for every file."""
    match = re.fullmatch(rf"(.{{1,{MAX_NAME}}})/([0-9]{{1,6}})", given)
    if not match or not given.isprintable():
        raise BadInput(f"--replica {given!r} is not a name and a number, such as chat/0.")
    name, number = match[1], int(match[2])
    terms = Terms(project=project, workload=name, replica=number)
    runs = any(
        (one.uid, one.workload, one.replica) == (caller_uid(), name, number)
        and None in (project, one.project)
        for one in read_leases(host, with_queue=False).all_holders
    )
    ours = None if runs else claimed(host, replace(job, env=replica_env(name, number), terms=terms))
    if ours is None:
        raise GpuyardError(f"{given} runs already. `gpuyard queue` shows it.")
    return ours


def as_unit(job: Job, restart: Restart, endpoint: str | None, crowd: Sequence[int] | None) -> Job:
    """A replica as an emitted unit runs it. `endpoint` is `[ADDRESS@]PORT[/PATH]`."""
    match = re.fullmatch(r"(?:([0-9a-f.:]+)@)?([0-9]{1,5})(/.*)?", endpoint or "")
    if endpoint and not match:
        raise BadInput(f"--ready {endpoint!r} is no port. Emit the unit again.")
    where = (
        Endpoint(int(match[2]), match[3], match[1] or LOOPBACK, bool(match[1])) if match else None
    )
    terms = structs.replace(job.terms, manager="systemd", crowd=Crowd(*crowd) if crowd else None)
    return replace(job, terms=terms, service=Service(restart, where), own_session=True)
