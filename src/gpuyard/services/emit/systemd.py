"""A unit for each replica, which runs it under `gpuyard run`, and a target for them all."""

import math
import os
import pwd
import shlex
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from gpuyard.host.caller import caller_uid
from gpuyard.host.unit_text import command_line, environment_file, environment_lines
from gpuyard.mig.state import boot_unit
from gpuyard.model.errors import BadInput
from gpuyard.model.units import MIB
from gpuyard.services.emit.text import slug
from gpuyard.services.replica import Replica, container_of

TARGET = "gpuyard-workloads.target"
_INSTALLED_IN = {False: "/etc/systemd/system", True: "%h/.config/systemd/user"}  # by `for_user`
_IMAGE_FLAGS = {"docker": "--docker", "podman": "--podman", "apptainer": "--sing-img"}


def systemd_files(
    replicas: Sequence[Replica], folder: Path, sim: str | None, for_user: bool, numbers: bool
) -> dict[str, str]:
    """System units, which run as the caller; or units for `systemctl --user`."""
    if not str(folder).isprintable() or str(folder).endswith(("\\", " ")):
        raise BadInput(f"a systemd unit cannot work in the folder {str(folder)!r}. Rename it.")
    gpuyard = [sys.executable, "-I", "-m", "gpuyard", *(["--sim", sim] if sim else [])]
    owner = [] if for_user or caller_uid() == 0 else [f"User={pwd.getpwuid(caller_uid()).pw_name}"]
    # A user's units cannot be ordered after the system's. There, --wait waits for the slices.
    after = [] if for_user else [boot_unit.NAME, "nvidia-persistenced.service", "network.target"]
    files = {}
    for gpu in sorted({replica[0].gpu for replica in replicas if replica[0].caps}):
        files[_mps_unit(gpu)] = _unit(
            f"MPS for the soft slices on GPU {gpu}",
            [f"After={' '.join(after)}"] if after else [],
            [
                "Type=notify",
                *owner,
                *environment_lines(_inherited()),
                f"ExecStart={command_line([*gpuyard, 'mps', '--device', str(gpu)])}",
            ],
        )
    for replica in replicas:
        first = replica[0]
        command, env = first.workload.started_as(
            first.replica, first.workload.port_of(first.replica)
        )
        flags = [
            f"--replica={first.name}",
            "--wait",
            *(["--numbers"] if numbers else []),
            *_parking(first.workload.park_after_s),
            *_place(replica),
            *_image(replica, folder, env),
        ]
        daemon = [_mps_unit(first.gpu)] if first.caps else []
        engine = ["docker.service"] if "--docker" in flags and not for_user else []
        earlier = [*after, *daemon, *engine]
        stem = f"gpuyard-{slug(first.workload.name)}-{first.replica}"
        # `systemctl show` gives any user what a unit sets itself, so these get a file.
        private = {name: value for name, value in env.items() if name in first.workload.env}
        public = {name: value for name, value in env.items() if name not in private}
        if private:
            files[f"{stem}.env"] = environment_file(private)
        files[f"{stem}.service"] = _unit(
            f"Replica {first.replica} of {slug(first.workload.name)}",
            [
                *(f"Requires={unit}" for unit in daemon),
                *([f"After={' '.join(earlier)}"] if earlier else []),
            ],
            [
                *owner,
                f"WorkingDirectory={str(folder).replace('%', '%%')}",
                *environment_lines(_inherited() | public),
                *([f"EnvironmentFile={_INSTALLED_IN[for_user]}/{stem}.env"] if private else []),
                f"ExecStart={command_line([*gpuyard, 'run', *flags, '--', *command])}",
                "SuccessExitStatus=143",
            ],
        )
    lines = [
        "[Unit]",
        "Description=The workloads that gpuyard has fitted",
        *(f"Wants={unit}" for unit in files if unit.endswith(".service")),
    ]
    lines += ["", "[Install]", f"WantedBy={'default' if for_user else 'multi-user'}.target"]
    return files | {TARGET: "\n".join(lines) + "\n"}


def _unit(description: str, ordering: Sequence[str], service: Sequence[str]) -> str:
    lines = ["[Unit]", f"Description={description} (gpuyard)", f"PartOf={TARGET}", *ordering]
    lines += ["StartLimitIntervalSec=0", "", "[Service]", *service]
    # Only gpuyard gets the SIGTERM, and passes it on as an MPS client needs.
    return "\n".join([*lines, "KillMode=mixed", "Restart=always", "RestartSec=5"]) + "\n"


def _mps_unit(gpu: int) -> str:
    """In a replica's own unit, the daemon would end with that replica, under its neighbours."""
    return f"gpuyard-workloads.mps{gpu}.service"


def _inherited() -> dict[str, str]:
    """What makes a command mean in a unit what it means here."""
    return {name: os.environ[name] for name in ("PATH", "GPUYARD_STATE_DIR") if name in os.environ}


def _parking(after_s: float | None) -> list[str]:
    if after_s is None:
        return []
    return ["--park-after=" + ("never" if math.isinf(after_s) else f"{after_s:.12g}s")]


def _place(replica: Replica) -> list[str]:
    """A profile or a GPU's number, which a reboot keeps."""
    first = replica[0]
    if first.slot.profile and not first.caps:
        return ["--profile", first.slot.profile.name]
    flags = ["--device", ",".join(str(one.gpu) for one in replica)]
    if first.caps:
        flags += ["--soft", "--mem", f"{first.caps.memory_bytes // MIB}M"]
        flags += ["--sms", str(first.caps.sms)] if first.caps.sms else []
    return flags


def _image(replica: Replica, folder: Path, env: Mapping[str, str]) -> list[str]:
    container = container_of(replica[0].workload, replica[0].replica, folder)
    if container is None:
        return []
    arguments = list(container.arguments)
    if container.engine != "apptainer":  # which inherits them by itself
        arguments += [word for name in env for word in ("--env", name)]
    return [
        _IMAGE_FLAGS[container.engine],
        container.image,
        f"--container-args={shlex.join(arguments)}",
    ]
