"""What `run --dry-run` would start."""

import shlex
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from gpuyard.model.cpus import format_cpus
from gpuyard.ui.terminal import aligned, or_dash, plain, show_json

if TYPE_CHECKING:
    from gpuyard.run.request import Grant
    from gpuyard.run.spec import LaunchSpec


def show_command(
    argv: Sequence[str],
    env: Mapping[str, str],
    lines: Sequence[str],
    more: Mapping[str, object],
    simulated: bool,
    as_json: bool,
) -> None:
    """A command as a shell would take it, below `lines`; or as JSON, beside `more`."""
    if as_json:
        show_json({"simulated": simulated, "argv": argv, "env": env, **more})
    else:
        note = ["On a simulated node."] if simulated else []
        print("\n".join([*lines, *note, "", _typed(argv, env)]))


def show_specs(
    specs: Sequence[tuple["Grant", "LaunchSpec"]], simulated: bool, as_json: bool
) -> None:
    """Each process's devices and command. The JSON's own `argv` and `env` are the first's."""
    rows = [("DEVICE", "NAME", "IN THE JOB", "VISIBLE AS", "CPUS", "NUMA")]
    jobs = []
    for grant, spec in specs:
        where, devices = (format_cpus(spec.cpus) or "-", or_dash(spec.numa)), []
        for number, (device, inside) in enumerate(zip(grant.devices, spec.inside, strict=True)):
            rows.append((device.label, plain(device.name or "?"), f"cuda:{number}", inside, *where))
            devices.append({"device": device.label, "uuid": device.uuid, "visible_as": inside})
        shown = {name: getattr(spec, name) for name in ("argv", "env", "cpus", "numa")}
        jobs.append(shown | {"devices": devices})
    first, *others = (spec for _, spec in specs)
    show_command(
        first.argv, first.env, aligned(rows), {**jobs[0], "jobs": jobs}, simulated, as_json
    )
    for spec in () if as_json else others:
        print(_typed(spec.argv, spec.env))


def _typed(argv: Sequence[str], env: Mapping[str, str]) -> str:
    settings = [f"{name}={shlex.quote(value)}" for name, value in env.items()]
    return plain(" ".join([*settings, shlex.join(argv)]))
