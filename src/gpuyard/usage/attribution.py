"""Whom a device's time is put down to."""

from collections.abc import Iterator
from itertools import groupby

from gpuyard.metrics.sampler import Observation, Sample
from gpuyard.model.gpu import Device

UNKNOWN_USER = "(unknown)"
ONLY_PARKED = "parked"  # the `lease` label of a device whose memory in use is that of parked jobs


def schedulable(sample: Sample) -> Iterator[Observation]:
    """One observation for each set of counters: a GPU with no MIG device, or a GPU instance."""
    for _, group in groupby(sample.observations, _counters):
        first, *rest = group
        gpu, instance = first.device.gpu, first.device.instance
        if gpu.lost or (instance is None and any(i.computes for i in gpu.instances)):
            continue
        if rest:
            lists = [seen.processes for seen in (first, *rest)]
            processes = tuple(process for listed in lists for process in listed or ())
            hidden = None in lists and not processes
            yield Observation(Device(gpu, instance), first.reading, None if hidden else processes)
        elif instance is None or instance.computes:
            yield first


def _counters(seen: Observation) -> tuple[int, int | None]:
    return seen.device.gpu.index, seen.device.instance.gi if seen.device.instance else None
