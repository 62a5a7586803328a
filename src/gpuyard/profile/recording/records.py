"""The recording format: JSON lines, each complete by itself, so a file cut short still opens."""

import math
import re
from collections.abc import Iterable, Iterator
from typing import Annotated, BinaryIO, Literal

import msgspec
from msgspec import Meta, Struct

from gpuyard.formats.stored import require_known_version
from gpuyard.model.errors import BadInput
from gpuyard.model.gpu import Device
from gpuyard.model.profile import Profile
from gpuyard.model.reading import Reading
from gpuyard.profile.recording.traces import KernelName, Site, Trace, Untraced

VERSION, VERSION_WITH_TRACES = 1, 2

RateFrom = Literal["rate", "metrics", "run-time", "counters"]
SubjectKind = Literal["job", "process", "device", "node", "log"]


class Header(Struct, frozen=True, kw_only=True, tag="gpuyard-recording"):
    """The first line. `subject` is what was followed; a `log` is another tool's."""

    version: int = VERSION
    subject: SubjectKind
    host: str | None = None
    simulated: bool = False
    started: float | None = None
    command: tuple[str, ...] = ()


class DeviceInfo(Struct, frozen=True, kw_only=True, omit_defaults=True, tag="device"):
    """Stands before a device's first sample. `profiles` are those of its GPU."""

    device: str
    name: str | None = None
    uuid: str | None = None
    gpu_name: str | None = None
    gpu_memory_bytes: int | None = None
    sm_count: int | None = None
    memory_bytes: int | None = None
    profiles: tuple[Profile, ...] = ()

    @property
    def slices(self) -> int | None:
        """The compute slices of its GPU instance, if it is a MIG device."""
        profile = re.match(r"(?:\dc\.)?([1-9])g\.", self.name or "")
        return int(profile[1]) if profile else None


class Point(Reading, frozen=True, kw_only=True, omit_defaults=True, tag="sample"):
    """A reading over the `seconds` before `time`, and the processes on the device."""

    device: str
    time: float
    seconds: float
    job_processes: int = 0
    job_memory_bytes: int | None = None
    other_processes: int = 0


class Throughput(Struct, frozen=True, kw_only=True):
    """A job's own figure. `error` is its standard error, as a share of `rate`."""

    rate: Annotated[float, Meta(gt=0)]
    rate_from: RateFrom
    error: float = 0
    latency_s: float | None = None


class Trial(Struct, frozen=True, kw_only=True):
    """The job's slowdown on `sms`, within `low` and `high`, over `runs` runs of `gpuyard try`.

    `by_counters` is the slowdown that the GPU's counters gave in the same runs, and
    `counters_apart` how far they were from it, as a share. `by_launches` is what the job's
    launches gave. Where there is such a figure, it is the one that `counters` stands for.
    """

    sms: Annotated[int, Meta(ge=1)]
    memory_bytes: int
    slowdown: Annotated[float, Meta(gt=0)]
    low: float
    high: float
    rate_from: RateFrom
    runs: int
    by_counters: float | None = None
    counters_apart: float | None = None
    by_launches: float | None = None


class End(Struct, frozen=True, kw_only=True, omit_defaults=True, tag="end"):
    """The last line of a run that was not cut short. Of several, the last counts.

    `stopped` says that gpuyard ended the job. `try` adds its `trials`, and for a job that
    reserves memory, the least under which it was seen to work.
    """

    time: float
    exit_code: int | None = None
    stopped: bool = False
    throughput: Throughput | None = None
    trials: tuple[Trial, ...] = ()
    memory_need_bytes: int | None = None


Record = Header | DeviceInfo | Point | End | Site | KernelName | Trace | Untraced


def describe(device: Device, label: str | None = None) -> DeviceInfo:
    """What a report needs to know of a device, on any machine."""
    return DeviceInfo(
        device=label or device.label,
        name=device.name,
        uuid=device.uuid,
        gpu_name=device.gpu.name,
        gpu_memory_bytes=device.gpu.memory_bytes,
        sm_count=device.instance.profile.sm_count if device.instance else device.sm_count,
        memory_bytes=device.memory_bytes,
        profiles=device.gpu.profiles,
    )


def append(file: BinaryIO, records: Iterable[Record]) -> None:
    """Write whole lines, and hand them to the system at once."""
    file.write(msgspec.json.Encoder().encode_lines(records))
    file.flush()


def parse_recording(lines: Iterable[tuple[int, str]], source: str) -> Iterator[Record]:
    """The records of numbered lines, header first. Only the last line may be damaged."""
    decode = msgspec.json.Decoder(Record).decode
    damage: BadInput | None = None
    opened = ended = False
    for number, line in lines:
        if line.isspace():
            continue
        if damage:
            raise damage
        try:
            if not opened:
                require_known_version(line, VERSION_WITH_TRACES, source, "recording")
            record: Record = decode(line)
            if type(record) is Point:  # the test for nearly every line; isinstance is slower
                if not 0 < record.seconds < math.inf:
                    raise ValueError("a sample lasts longer than 0 seconds")
            elif isinstance(record, Header) == opened:
                raise ValueError("a recording has one header, on its first line")
        except (ValueError, RecursionError) as error:  # msgspec's errors are ValueErrors
            if not opened and '"gpuyard-batch"' in line:
                raise BadInput(
                    f"{source} is a batch's record. `report` reads what `profile -o` writes."
                ) from None
            damage = BadInput(f"{source}, line {number} is damaged: {error}. Mend or remove it.")
            # Past an end, no note would say that a whole line, with its trials, was left out.
            if not opened or (ended and line.endswith("\n")):
                raise damage from None
            continue
        opened, ended = True, type(record) is End
        yield record
