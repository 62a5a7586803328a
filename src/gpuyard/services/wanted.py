"""The replicas that a file asks for: how each starts, and the definition to compare it by."""

import os
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from hashlib import blake2b
from typing import NamedTuple

import msgspec
from msgspec import Struct, structs

from gpuyard.fitting.workflow import FitInputs
from gpuyard.fitting.workload import Workload
from gpuyard.host.job import CannotStart
from gpuyard.run.containers.oci import image_id
from gpuyard.run.job import Job
from gpuyard.run.keeping.service import Service
from gpuyard.services.environment import Filling
from gpuyard.services.records import Key, Record, Records
from gpuyard.services.replica import job_of

MARK = "GPUYARD_REPLICAS"  # the folder of its log, by which a replica is known if its lease is lost
OPTIONS = ("--soft", "--numbers")
# A change of one of these needs a new place.
PLACING = {"memory", "sms", "profile", "gpus", "recording", "max-slowdown", "park-after"}
PLACING |= {"background", "name", "--soft"}


class Options(NamedTuple):
    """How `up` plans and starts."""

    soft: bool
    headroom: float
    keep_whole: int
    numbers: bool
    sim: str | None


class Definition(Struct, frozen=True):
    """A digest of each key that is set. A keeper has it, and outlasts an upgrade."""

    keys: dict[str, str]
    port: int | None = None

    @property
    def digest(self) -> str:
        """Of them all."""
        return blake2b(msgspec.json.encode(self.keys), digest_size=8).hexdigest()

    def changes(self, other: "Definition") -> list[str]:
        """The keys in which they differ."""
        return [key for key in self.keys | other.keys if self.keys.get(key) != other.keys.get(key)]


class Wanted(NamedTuple):
    """One replica. Its `job` has no place yet."""

    workload: Workload
    number: int
    job: Job
    definition: Definition
    record: Record

    @property
    def key(self) -> Key:
        """Which it is."""
        return self.workload.name, self.number


def wanted_replicas(inputs: FitInputs, options: Options, records: Records) -> list[Wanted]:
    """In the order of the file."""
    wanted, version_of = [], cache(_image_version)
    for workload in inputs.workloads:
        for number in range(workload.replicas):
            job = job_of(inputs, workload, number, options.sim)
            version = version_of(*job.container[:2]) if job.container else None
            definition = _definition(inputs, workload, number, options, version)
            record = Record(file=inputs.project.file, workload=workload.name, replica=number)
            record = structs.replace(record, definition=definition.digest)
            service = Service(
                workload.restart or "on-failure",
                workload.endpoint(number, published=job.engine in ("docker", "podman")),
                records.log_of(record.key),
                msgspec.json.encode(definition).decode(),
                partial(records.write, record),
            )
            unbuffered = {"PYTHONUNBUFFERED": os.environ.get("PYTHONUNBUFFERED", "1")}
            job = replace(
                job,
                env={**unbuffered, **job.env, MARK: str(records.folder)},
                terms=structs.replace(job.terms, manager="up", phase="starting"),
                numbers=options.numbers,
                own_session=True,
                service=service,
            )
            wanted.append(Wanted(workload, number, job, definition, record))
    return wanted


def _definition(
    inputs: FitInputs, workload: Workload, number: int, options: Options, image_version: str | None
) -> Definition:
    port, demand = workload.port_of(number), workload.demand
    filling = Filling(workload, number, port, inputs.folder)
    keys = {
        "command": filling.command,
        "image": workload.image and (filling.image, image_version),
        "env": sorted(filling.given_env.items()),
        "volumes": list(map(str, filling.volumes)),
        "container-args": filling.container_args,
        "port": port,
        "listen": workload.image and workload.listen,
        "ready": workload.ready,
        "restart": workload.restart or "on-failure",
        "memory": workload.memory_bytes,
        "sms": workload.sms and str(workload.sms),
        "profile": workload.profile,
        "gpus": workload.gpus,
        "recording": demand and (demand.memory_bytes, demand.sms, demand.profiles),
        "max-slowdown": demand and workload.max_slowdown,
        "park-after": workload.park_after_s,
        "lend": workload.lends,
        "background": workload.background,
        "folder": os.path.realpath(inputs.folder),
        "name": inputs.project.name and inputs.project.id,
        "--soft": options.soft and not workload.background,
        "--numbers": options.numbers,
    }
    digests = {
        key: blake2b(ascii(value).encode(), digest_size=8).hexdigest()
        for key, value in keys.items()
        if value
    }
    return Definition(digests, port)


def _image_version(engine: str, image: str) -> str | None:
    """An image that was built or pulled anew under its old name is a change too."""
    with suppress(OSError, CannotStart):
        if engine != "apptainer":
            return image_id(engine, image)
        return f"{(status := os.stat(image)).st_size} {status.st_mtime_ns}"
    return None
