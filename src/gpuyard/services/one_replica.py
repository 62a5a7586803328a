"""`run --workload` and `run --replica`: starting one replica by itself."""

import os
import re
import socket
from collections.abc import Callable, Sequence
from dataclasses import replace

from gpuyard.driver.node import Node
from gpuyard.fitting.workflow import HEADROOM, read_situation
from gpuyard.fitting.workloads import MAX_NAME, replica_env
from gpuyard.host.host import Host
from gpuyard.model.errors import BadInput, GpuyardError
from gpuyard.model.gpu import usable_devices
from gpuyard.model.lease import Terms
from gpuyard.run.start import DeviceRun
from gpuyard.services.replica import (
    claim_replica,
    device_run,
    next_replica,
    planned_place,
    request_for,
    require_command,
)

Keep = Callable[[socket.socket], None]  # holds a replica's claim for as long as the command runs


def workload_run(
    node: Node,
    given: str,
    argv: Sequence[str],
    soft: bool,
    waits: bool,
    sim: str | None,
    keep: Keep,
) -> DeviceRun:
    """The next replica of `FILE:NAME`. `argv` stands in for its command."""
    splits = [(given[: colon.start()], given[colon.end() :]) for colon in re.finditer(":", given)]
    if not splits:
        raise BadInput(f"--workload {given!r} has no name. Write it like workloads.yaml:chat.")
    file, name = next((split for split in splits if os.path.isfile(split[0])), splits[-1])
    situation = read_situation(node, file)
    number, claim = next_replica(node.host, situation, name)
    keep(claim)
    replica = planned_place(situation, f"{name}/{number}", soft, HEADROOM)
    if not argv:
        require_command(replica[0].workload)
    profile = replica[0].slot.profile
    free = {device.name for device in usable_devices(situation.gpus) if not device.may_have_jobs}
    if profile and profile.name not in free and not waits:
        raise GpuyardError(
            f"the plan gives {name} a {profile.name} slice, and none is free. Make the slices with "
            f"`gpuyard fit {file} | sudo gpuyard mig apply -f -`; or add --soft, or --wait."
        )
    return device_run(replica, request_for(replica, any_alike=True), situation.folder, sim, argv)


def as_replica(host: Host, run: DeviceRun, given: str, keep: Keep) -> DeviceRun:
    """`run`, under the name `NAME/N`."""
    match = re.fullmatch(rf"(.{{1,{MAX_NAME}}})/([0-9]{{1,6}})", given)
    if not match or not given.isprintable():
        raise BadInput(f"--replica {given!r} is not a name and a number, such as chat/0.")
    name, number = match[1], int(match[2])
    if (claim := claim_replica(host, name, number)) is None:
        raise GpuyardError(f"{given} runs already. `gpuyard queue` shows it.")
    keep(claim)
    return replace(run, env=replica_env(name, number), terms=Terms(workload=name, replica=number))
