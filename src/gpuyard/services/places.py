"""Keeping a file's places on the GPUs while one replica makes way for another.

Each is a ticket at the head of the queue, which those replicas pass.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from gpuyard.fitting.workflow import FitInputs
from gpuyard.host.leases import ticket
from gpuyard.model.gpu import Device, usable_devices
from gpuyard.model.lease import Holder, WaitRequest
from gpuyard.services.up import Start


@contextmanager
def gpus_kept(
    inputs: FitInputs, leaving: Sequence[Holder]
) -> Iterator[Callable[[FitInputs], None]]:
    """For a whole rollout: what some replicas leave may be needed by later ones.

    The function given takes in the slices that these GPUs have by now.
    """
    gpus = {device.gpu.index for device in _devices_of(inputs, leaving)}
    with ticket(inputs.host, WaitRequest(uid=inputs.uid)) as place:
        place.number = 1  # behind drains only

        def keep(now: FitInputs) -> None:
            if devices := [one for one in usable_devices(now.found) if one.gpu.index in gpus]:
                place.want(devices, "the GPUs of its rollout")

        keep(inputs)
        yield keep


@contextmanager
def places_kept(
    inputs: FitInputs, leaving: Sequence[Holder], coming: Sequence[Start]
) -> Iterator[None]:
    """For one step. Parked jobs too wait for this one, or they would wake into the room."""
    labels = {part.device for start in coming if start.job.passes_queue for part in start.place}
    devices = [device for device in usable_devices(inputs.found) if device.label in labels]
    request = WaitRequest(uid=inputs.uid, waking=os.getpid(), keeps_place=True)
    with ticket(inputs.host, request) as place:
        if devices := devices + _devices_of(inputs, leaving):
            place.want(devices, "a replica's place")
        yield


def _devices_of(inputs: FitInputs, holders: Sequence[Holder]) -> list[Device]:
    jobs = {holder.job for holder in holders if not holder.background}
    held = inputs.leases.jobs(usable_devices(inputs.found))
    return [device for one, devices in held.items() if one.job in jobs for device in devices]
