"""A Compose file, with a service for each replica."""

from collections.abc import Sequence
from typing import Any

from gpuyard.fitting.needs import Assignment
from gpuyard.services.emit.text import literal, quoted_yaml, slug
from gpuyard.services.replica import Replica

_HEADER = """\
# These containers take no leases, so gpuyard shows them as unleased use.
"""
_BY_POSITION = """\
# Compose cannot ask for a kind of slice, only for one by its place, GPU:INDEX. That can go stale
# when a GPU's slices are made again, as after a reboot or a change. The label gpuyard.slice says
# what each service must have: compare it with `gpuyard mig list`, or emit this file again.
"""
GUESSED = (
    "the slices do not exist yet, so their places are guessed. Emit the file again after "
    "`gpuyard mig apply -f mig.yaml`."
)


def compose_file(replicas: Sequence[Replica]) -> str:
    """Every replica has an image."""
    every = [one for replica in replicas for one in replica]
    places = _places(every)
    services = {}
    for replica in replicas:
        workload, number = replica[0].workload, replica[0].replica
        port = workload.port_of(number)
        command, env = workload.started_as(number, port)
        ids = [places[one] for one in replica]
        device = {"driver": "nvidia", "device_ids": ids, "capabilities": ["gpu"]}
        service: dict[str, Any] = {
            "image": literal(workload.image or ""),
            "command": list(map(literal, command)),
            "environment": {
                n: literal(v) for n, v in (env | {"GPUYARD_DEVICE": ",".join(ids)}).items()
            },
            "ports": [workload.published(number)] if port else [],
            "labels": {"gpuyard.slice": replica[0].kind},
            "restart": "unless-stopped",
            "deploy": {"resources": {"reservations": {"devices": [device]}}},
        }
        services[f"{slug(workload.name)}-{number}"] = {k: v for k, v in service.items() if v}
    header = _HEADER + (_BY_POSITION if any(one.slot.profile for one in every) else "")
    if places_are_guessed(every):
        header += f"# Warning: {GUESSED}\n"
    return header + quoted_yaml({"name": "gpuyard-workloads", "services": services})


def places_are_guessed(assignments: Sequence[Assignment]) -> bool:
    """Whether some slice is yet to be made."""
    return any(one.slot.profile and not one.device for one in assignments)


def _places(assignments: Sequence[Assignment]) -> dict[Assignment, str]:
    """The driver usually numbers the largest slices first."""
    places = {one: one.device or str(one.gpu) for one in assignments}
    taken = set(places.values())
    for one in sorted(assignments, key=lambda one: -one.slot.size):
        if one.slot.profile and not one.device:
            labels = (f"{one.gpu}:{index}" for index in range(len(assignments) + 1))
            places[one] = next(label for label in labels if label not in taken)
            taken.add(places[one])
    return places
