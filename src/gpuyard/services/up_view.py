"""What `up` says of the difference, and of how far it has come."""

import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from gpuyard.driver.node import Node
from gpuyard.fitting.needs import Assignment
from gpuyard.fitting.notes import listed
from gpuyard.model.catalog import usual_compute_profiles
from gpuyard.model.gpu import Device, Gpu, unmade_slice, usable_devices
from gpuyard.run.describe import describe
from gpuyard.run.job import Job
from gpuyard.run.request import Background, Grant, Soft
from gpuyard.services.difference import Difference, key_of, named
from gpuyard.services.environment import replica_env
from gpuyard.services.records import Key, Records
from gpuyard.services.up import Start
from gpuyard.services.wanted import MARK
from gpuyard.ui.terminal import plain

_STARTED_BY = {"systemd": "systemd", None: "`gpuyard run` or an earlier release"}


def names(keys: Iterable[Key]) -> str:
    """The first few."""
    return listed([named(key) for key in keys])


def difference_lines(difference: Difference, records: Records) -> list[str]:
    """What is to be done, and why."""
    lines = []
    if difference.surplus:
        lines.append(
            f"To stop, since the file does not have them: {names(map(key_of, difference.surplus))}"
        )
    if difference.new:
        lines.append(f"To start: {names(one.key for one in difference.new)}")
    alike: dict[str, list[Key]] = defaultdict(list)
    for change in difference.changed:
        alike[", ".join(change.keys)].append(change.wanted.key)
    lines += [f"To replace, for a change of {why}: {names(keys)}" for why, keys in alike.items()]
    return list(map(plain, [*lines, *_notes(difference, records)]))


def _notes(difference: Difference, records: Records) -> Iterator[str]:
    ended: dict[str, list[Key]] = defaultdict(list)
    for one in difference.new:
        if (record := records.read(one.key)) and not record.was_stopped:
            ended[str(record)].append(one.key)
    yield from (f"note: {names(keys)}: the last start {how}." for how, keys in ended.items())
    if difference.finished:
        yield f"note: {names(difference.finished)}: finished, until a change or `down`."
    for manager, starter in _STARTED_BY.items():
        if keys := [key_of(one) for one in difference.others if one.manager == manager]:
            yield f"note: {names(keys)}: started by {starter}, so not compared with the file."
    if keys := [key_of(one) for one in difference.current if one.phase != "ready"]:
        yield f"note: {names(keys)}: not ready yet."


def start_line(node: Node, gpus: Sequence[Gpu], start: Start) -> str:
    """Without its variables, which may hold secrets."""
    argv = _engine_argv(node, gpus, start) or start.job.argv
    return plain(f"{named(start.wanted.key)} on {_where(start.job)}: {shlex.join(argv)}")


def dry_run_json(
    node: Node, gpus: Sequence[Gpu], difference: Difference, starts: Sequence[Start]
) -> dict[str, Any]:
    """Values that do not stand in the file itself are hidden."""
    changed = {change.wanted.key: change.keys for change in difference.changed}
    replicas = []
    for start in starts:
        job, written = start.job, start.wanted.workload.env
        own = replica_env(*start.wanted.key)
        env = {
            name: value if name in own or "${" not in written.get(name, "${") else "***"
            for name, value in job.env.items()
            if name in written or name not in (MARK, "PYTHONUNBUFFERED")
        }
        replicas.append(
            {
                "name": job.terms.workload,
                "replica": job.terms.replica,
                "action": "replace" if start.wanted.key in changed else "start",
                "changed": changed.get(start.wanted.key, []),
                "on": _where(job),
                "image": job.container.image if job.container else None,
                "argv": job.argv,
                "container_argv": _engine_argv(node, gpus, start),
                "env": env,
            }
        )
    stop = [{"name": one.workload, "replica": one.replica} for one in difference.surplus]
    return {"replicas": replicas, "stop": stop}


def _where(job: Job) -> str:
    request = job.request
    return f"{request} on GPU {request.named}" if isinstance(request, Soft) else str(request)


def _engine_argv(node: Node, gpus: Sequence[Gpu], start: Start) -> list[str] | None:
    """One in the background is shown on the first device, since it has no place until it starts."""
    job, place = start.job, start.place
    if not job.container:
        return None
    if place:
        caps = place[0].caps
        grant = Grant(tuple(_device(gpus, one) for one in place), caps, soft=bool(caps))
    else:
        request = Background(least_bytes=start.wanted.workload.least_bytes)
        offers = filter(None, map(request.grant_on, usable_devices(gpus)))
        grant = next(offers, Grant((Device(gpus[0]),)))
    return describe(node, job, [grant], (), lambda _: None)[0].argv


def _device(gpus: Sequence[Gpu], place: Assignment) -> Device:
    gpu, profile = next(gpu for gpu in gpus if gpu.index == place.gpu), place.slot.profile
    if found := [device for device in usable_devices([gpu]) if device.label == place.device]:
        return found[0]
    if profile is None:
        return Device(gpu)
    kind = next(one for one in usual_compute_profiles(profile) if one.slices == profile.slices)
    return unmade_slice(gpu, profile, kind)
