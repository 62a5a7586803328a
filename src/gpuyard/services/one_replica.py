"""`run --workload` and `run --replica`: starting one replica by itself."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace

from gpuyard.driver.node import Node
from gpuyard.fitting.workflow import HEADROOM, FitInputs, read_inputs
from gpuyard.fitting.workloads import MAX_NAME, replica_env
from gpuyard.host.host import Host
from gpuyard.model.errors import BadInput, GpuyardError
from gpuyard.model.gpu import usable_devices
from gpuyard.model.lease import Terms
from gpuyard.run.job import Job
from gpuyard.services.replica import (
    Replica,
    background_request,
    claimed,
    job_of,
    next_replica,
    planned_place,
    request_for,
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
    if workload.background:
        request = background_request(workload)
    else:
        replica = planned_place(inputs, f"{name}/{number}", soft, HEADROOM)
        if not waits:
            _require_slice(replica, inputs, file)
        request = request_for(replica, any_alike=True)
    return replace(job_of(workload, number, request, inputs.folder, sim, argv), claims=(claim,))


def _require_slice(replica: Replica, inputs: FitInputs, file: str) -> None:
    name, profile = replica[0].workload.name, replica[0].slot.profile
    free = {device.name for device in usable_devices(inputs.gpus) if not device.may_have_jobs}
    if profile and profile.name not in free:
        raise GpuyardError(
            f"the plan gives {name} a {profile.name} slice, and none is free. Make the slices with "
            f"`gpuyard fit {file} | sudo gpuyard mig apply -f -`; or add --soft, or --wait."
        )


def as_replica(host: Host, job: Job, given: str) -> Job:
    """`job`, under the name `NAME/N`."""
    match = re.fullmatch(rf"(.{{1,{MAX_NAME}}})/([0-9]{{1,6}})", given)
    if not match or not given.isprintable():
        raise BadInput(f"--replica {given!r} is not a name and a number, such as chat/0.")
    name, number = match[1], int(match[2])
    job = replace(job, env=replica_env(name, number), terms=Terms(workload=name, replica=number))
    if (ours := claimed(host, job)) is None:
        raise GpuyardError(f"{given} runs already. `gpuyard queue` shows it.")
    return ours
