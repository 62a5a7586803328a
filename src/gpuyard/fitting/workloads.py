"""Reading the workloads file of `fit`, `up` and `run --workload`."""

import ipaddress
import math
import re
import shlex
from collections.abc import Iterable
from typing import Annotated, Any, cast, get_args

from msgspec import Meta, Struct

from gpuyard.fitting.workload import Volume, Workload
from gpuyard.formats.document import Document
from gpuyard.model.caps import parse_sms
from gpuyard.model.errors import BadInput
from gpuyard.model.profile import parse_profile_name
from gpuyard.model.service import LOOPBACK, Restart
from gpuyard.model.units import parse_park_after, parse_size

VERSION = "v1"
MAX_JOBS = 100_000

MAX_NAME = 200  # of one that is started, since its lease carries it
_LAST_PORT = 65535
_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_OURS = ("CUDA_VISIBLE_DEVICES", "CUDA_MPS_", "GPUYARD_")

_Text = Annotated[str, Meta(min_length=1)]


class _File(Struct, forbid_unknown_fields=True):
    version: str
    workloads: Annotated[list[Any], Meta(min_length=1)]
    name: str | None = None


class _Entry(Struct, rename="kebab", forbid_unknown_fields=True):
    name: _Text | int
    replicas: Annotated[int, Meta(ge=0, le=MAX_JOBS)] = 1
    memory: str | int | float | None = None
    profile: str | int | None = None
    recording: _Text | None = None
    max_slowdown: Annotated[float, Meta(ge=1)] | None = None
    gpus: Annotated[int, Meta(ge=1, le=64)] | None = None
    sms: str | None = None
    command: Annotated[list[str], Meta(min_length=1)] | None = None
    image: _Text | None = None
    env: dict[str, str] | None = None
    port: Annotated[int, Meta(ge=1, le=_LAST_PORT)] | None = None
    listen: str | None = None
    env_file: _Text | list[_Text] | None = None
    volumes: list[_Text] | None = None
    container_args: str | list[str] | None = None
    ready: str | None = None
    restart: str | None = None
    park_after: str | int | float | None = None
    lend: bool = False
    background: bool = False


def workloads_in(document: Document) -> list[Workload]:
    """The workloads that have replicas, in the file's order."""
    document.require_version(VERSION)
    workloads: dict[str, Workload] = {}
    ports: dict[int, str] = {}
    for number in range(len(document.convert(_File).workloads)):
        workload = _workload(document, number)
        if workloads.setdefault(workload.name, workload) is not workload:
            message = f"there is already a workload {workload.name!r}. Rename one, or use replicas."
            raise document.error(message, "workloads", number, "name")
        _check_ports(document, number, workload, ports)
    if not 0 < sum(workload.replicas for workload in workloads.values()) <= MAX_JOBS:
        message = f"the replicas must add up to 1 to {MAX_JOBS:,}. `gpuyard down` stops them all."
        raise document.error(message, "workloads")
    return [workload for workload in workloads.values() if workload.replicas]


def _workload(document: Document, number: int) -> Workload:
    _check_spelling(document, number)
    entry = document.convert(_Entry, "workloads", number)
    key = "memory"
    try:
        memory_bytes = None if entry.memory is None else parse_size(str(entry.memory))
        key = "profile"
        profile = None if entry.profile is None else _profile(str(entry.profile))
        key = "sms"
        sms = None if entry.sms is None else parse_sms(entry.sms)
        key = "env"
        require_variable_names(entry.env or {})
        key = "listen"
        listen = _listen(entry)
        key = "volumes"
        volumes = tuple(_volume(entry, text) for text in entry.volumes or ())
        key = "container-args"
        container_args = _container_args(entry)
        key = "ready"
        _check_ready(entry)
        key = "restart"
        restart = _restart(entry)
        key = "park-after"
        park_after_s = _park_after(entry)
        key = "background" if entry.background else "lend"
        _check_lending(entry, park_after_s)
        key = "name"
        _check_start(entry)
        _require_one_size(entry)
    except BadInput as error:
        raise document.error(f"{entry.name}: {error}", "workloads", number, key) from None
    return Workload(
        name=str(entry.name),
        replicas=entry.replicas,
        memory_bytes=memory_bytes,
        profile=profile,
        recording=entry.recording,
        max_slowdown=entry.max_slowdown or 1.2,
        gpus=entry.gpus,
        sms=sms,
        command=tuple(entry.command or ()),
        image=entry.image,
        env=entry.env or {},
        env_files=(entry.env_file,)
        if isinstance(entry.env_file, str)
        else (*(entry.env_file or ()),),
        volumes=volumes,
        container_args=container_args,
        ready=entry.ready,
        restart=restart,
        port=entry.port,
        listen=listen,
        park_after_s=park_after_s,
        lends=entry.lend,
        background=entry.background,
    )


def _check_spelling(document: Document, number: int) -> None:
    """Slips of YAML, for which the name of the expected type would not help."""
    raw = document.data["workloads"][number]
    if not isinstance(raw, dict):
        return
    command, env = raw.get("command"), raw.get("env")
    if isinstance(command, str):
        message = "command is a list, which no shell reads: [python, serve.py], or [sh, -c, '…']."
        raise document.error(message, "workloads", number, "command")
    if isinstance(env, list):
        message = "env has names with values, such as {HF_HOME: /data}, and is no list."
        raise document.error(message, "workloads", number, "env")
    lists = {key: raw.get(key) for key in ("command", "volumes", "container-args")}
    for key, texts in (*lists.items(), ("env", isinstance(env, dict) and [*env.values()])):
        if isinstance(texts, list) and any(isinstance(text, dict) for text in texts):
            message = f'{key}: put text with braces or a colon in quotes, as in "{{port}}".'
            if key == "volumes":
                message = "a volume is one text, such as ./weights:/weights:ro."
            raise document.error(message, "workloads", number, key)


def require_variable_names(names: Iterable[str]) -> None:
    """Refuse what is no name, or is gpuyard's to set."""
    for name in names:
        if not _VARIABLE.fullmatch(name):
            raise BadInput(f"{name!r} is no name for a variable. Use letters, digits and _.")
        if name.startswith(_OURS):
            raise BadInput(f"gpuyard sets {name} itself, to give the replica its slice. Remove it.")


def _listen(entry: _Entry) -> str:
    if entry.listen is None:
        return LOOPBACK
    if not (entry.port and entry.image) or entry.image.endswith(".sif"):
        raise BadInput(
            "listen is where Docker or Podman publishes a port, so it needs such an image and a "
            "port. Any other server chooses its address itself: put that in its command."
        )
    address = entry.listen.strip().strip("[]")
    try:
        return str(ipaddress.ip_address(LOOPBACK if address == "localhost" else address))
    except ValueError:
        raise BadInput(
            f"listen is an IP address with no port, not {entry.listen!r}. For all, give 0.0.0.0."
        ) from None


def _volume(entry: _Entry, text: str) -> Volume:
    if not entry.image:
        raise BadInput("volumes go into a container. Give it an image, or remove them.")
    # The colon of ${NAME:-default} divides nothing.
    source, target, options, *more = [*re.split(r":(?![^{}]*\})", text.strip()), "", ""][:4]
    if not source or not target.startswith("/") or any(more):
        raise BadInput(
            f"{text!r} is no volume. Write SOURCE:/TARGET, such as ./weights:/weights:ro."
        )
    return Volume(source, target, tuple(filter(None, options.split(","))))


def _container_args(entry: _Entry) -> tuple[str, ...]:
    words = entry.container_args or []
    if words and not entry.image:
        raise BadInput("container-args are for a container. Give it an image, or remove them.")
    try:
        words = shlex.split(words) if isinstance(words, str) else words
    except ValueError:
        raise BadInput("container-args has a quote that is not closed. Close it.") from None
    if joined := next((word for word in words if re.match(r"--?[\w-]+\s", word)), None):
        raise BadInput(f"{joined!r} would be one word. Put a comma or = after the flag.")
    if ours := next(
        (word for word in words if re.fullmatch(r"(--gpus|--detach|-d)(=.*)?", word)), ""
    ):
        raise BadInput(f"gpuyard gives the container its GPUs, and waits for it. Remove {ours}.")
    return tuple(words)


def _check_ready(entry: _Entry) -> None:
    if entry.ready is not None and not re.fullmatch(r"/[!-~]*", entry.ready):
        raise BadInput(f"ready is the path of a URL, such as /health, not {entry.ready!r}.")
    if entry.ready and not entry.port:
        raise BadInput("ready is asked for on its port. Give it a port.")


def _restart(entry: _Entry) -> Restart | None:
    word = {"false": "no", "unless-stopped": "always"}.get(entry.restart or "", entry.restart)
    if word not in (None, *get_args(Restart)):
        raise BadInput(f"restart is on-failure, always or no, not {entry.restart!r}.")
    return cast(Restart | None, word)


def _park_after(entry: _Entry) -> float | None:
    seconds = None if entry.park_after is None else parse_park_after(str(entry.park_after))
    if seconds and seconds < math.inf and (entry.gpus or 1) > 1:
        raise BadInput("a replica with several GPUs cannot be parked. Remove park-after.")
    return seconds


def _check_lending(entry: _Entry, park_after_s: float | None) -> None:
    if entry.lend and (entry.gpus or 1) > 1:
        raise BadInput("a replica with several GPUs cannot lend. Remove lend.")
    if not entry.background:
        return
    for key in ("lend", "profile", "gpus", "sms"):
        if getattr(entry, key):
            raise BadInput(f"background and {key} do not go together. Give memory, and no {key}.")
    if entry.memory is None and not entry.recording:
        raise BadInput("its size is missing. Give memory, which is its cap, or a recording.")
    if park_after_s == math.inf:
        raise BadInput("a background replica gives way by being parked. Remove park-after.")


def _check_start(entry: _Entry) -> None:
    name = str(entry.name)
    if (entry.command or entry.image) and (len(name) > MAX_NAME or name != " ".join(name.split())):
        raise BadInput(f"a name that is started has one line, of up to {MAX_NAME} characters.")
    if (entry.image or "").startswith("-"):
        raise BadInput(f"{entry.image!r} is not an image.")


def _check_ports(
    document: Document, number: int, workload: Workload, taken: dict[int, str]
) -> None:
    problem = None
    if workload.port is None:
        problem = "it uses {port}. Give it a port" if workload.uses("{port}") else None
    elif workload.port + workload.replicas - 1 > _LAST_PORT:
        problem = f"its replicas count up past port {_LAST_PORT}. Start lower"
    else:
        for port in range(workload.port, workload.port + workload.replicas):
            if taken.setdefault(port, workload.name) != workload.name:
                problem = f"port {port} is also {taken[port]}'s, since replicas count up. Move one"
    if problem:
        raise document.error(f"{workload.name}: {problem}.", "workloads", number, "port")


def _profile(text: str) -> str:
    if not text.isdecimal() and (name := parse_profile_name(text)).compute_slices != name.slices:
        raise BadInput(f"{text} shares its memory with others. Name a GPU instance profile.")
    return text


def _require_one_size(entry: _Entry) -> None:
    given = [key for key in ("profile", "recording", "gpus") if getattr(entry, key) is not None]
    if len(given) > 1:
        raise BadInput(f"{given[0]} and {given[1]} do not go together. Keep one.")
    if not given and entry.memory is None:
        raise BadInput("its size is missing. Give memory, a profile, a recording or gpus.")
    if entry.sms and entry.gpus:
        raise BadInput("sms and gpus do not go together. Keep one.")
    if entry.max_slowdown and not entry.recording:
        raise BadInput("max-slowdown needs a recording, which `gpuyard profile -o` makes.")
