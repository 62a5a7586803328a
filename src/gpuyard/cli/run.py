"""`gpuyard run`: one job on a device, an MPI job, or one rank of one."""

import math
import os
import re
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from gpuyard.cli.mpi_options import chosen_job, given_flags, mpi_options, refuse, refuse_empty
from gpuyard.cli.options import (
    INTERVAL,
    SIZE,
    SMS,
    TIME_LIMIT,
    chosen_node,
    chosen_sim,
    json_option,
    max_slowdown_option,
    sim_for_jobs,
)
from gpuyard.ui.terminal import say

if TYPE_CHECKING:
    import socket

    from gpuyard.run.start import DeviceRun

_FOR_DEVICES = (
    *("mem", "profile", "like", "max_slowdown", "device", "gpus", "share", "create", "each"),
    *("wait", "docker", "podman", "soft", "sms", "time", "timeout", "detach", "numbers"),
    *("workload", "replica"),
)
_FOR_RUNNERS = ("runner_bin", "runner_args", "num_procs", "app_run_cmd", "hostfile", "cache_dir")
# Each option, and those that it cannot go with.
_CLASHES = {
    "profile": ("like", "gpus", "share"),
    "device": ("gpus", "create"),
    "gpus": ("share", "create", "each"),
    "share": ("create", "each", "like"),
    "soft": ("share", "gpus", "create", "each"),
    "workload": (
        *("mem", "profile", "like", "device", "gpus", "share", "create", "each", "sms", "replica"),
        *("docker", "podman", "sing_img"),
    ),
    "replica": ("each",),
    "create": ("each",),
    "docker": ("podman", "sing_img"),
    "podman": ("sing_img",),
}


@click.command(
    "run",
    context_settings={"allow_interspersed_args": False},
    epilog="Example: gpuyard run --mem 8G -- python serve.py",
)
@click.option("--mem", type=SIZE, help="Take the smallest free device with this much memory.")
@click.option("--profile", metavar="NAME", help="Take a free slice of this profile.")
@click.option("--like", metavar="RECORDING", help="Take the smallest that serves this job.")
@max_slowdown_option("With --like: the most that a slice may slow it.")
@click.option("--workload", metavar="FILE:NAME", help="Start its next replica, as `fit` plans it.")
@click.option("--replica", metavar="NAME/N", help="Count the job as this replica of a workload.")
@click.option("--device", metavar="ID[,ID...]", help="Take these devices.")
@click.option("--gpus", type=click.IntRange(1), metavar="N", help="The N best-connected free GPUs.")
@click.option("--soft", is_flag=True, help="Cap it at --mem and --sms, beside other jobs (MPS).")
@click.option("--sms", type=SMS, metavar="N|P%", help="With --soft: its share of the SMs.")
@click.option("--share", is_flag=True, help="Only reserve --mem, unenforced; see --soft.")
@click.option("--create", is_flag=True, help="Carve the slice, and remove it afterwards (root).")
@click.option("--each", is_flag=True, help="Start one process on every matching slice.")
@click.option("--wait", is_flag=True, help="Queue until the devices are free.")
@click.option("--timeout", type=INTERVAL, help="Queue for at most this long, then exit 1.")
@click.option("--time", type=TIME_LIMIT, help="End the job after this long, with exit 124.")
@click.option("--detach", is_flag=True, help="Run in the background, with a log.")
@click.option("--numbers", is_flag=True, help="Name the device by number, never by UUID (vLLM).")
@click.option("--docker", metavar="IMAGE", help="Run in this image, with Docker.")
@click.option("--podman", metavar="IMAGE", help="Run in this image, with Podman.")
@mpi_options
@click.option("--mapping", metavar="FILE", help="Use this mapping, not the cached one.")
@click.option("--per-rank", is_flag=True, help="Bind one rank, under torchrun or any launcher.")
@click.option("--mps", is_flag=True, help="Let MPI ranks that share a GPU run at once.")
@click.option("--launcher", hidden=True)
@click.option("--report", hidden=True)
@click.option("--preload", hidden=True, type=Path)
@click.option("--dry-run", is_flag=True, help="Show what would start, and start nothing.")
@json_option
@click.argument("argv", nargs=-1, metavar="[-- COMMAND...]", type=click.UNPROCESSED)
def command(argv: tuple[str, ...], **given: Any) -> None:
    """Run a job on the right GPU or slice, with the CPUs beside it, and exit as it does.

    With no command, open a shell there. With --runner-bin, start an MPI job in the order that
    `gpuyard tune` found.
    """
    refuse_empty(
        "docker", "podman", "sing_img", "like", "hostfile", "mapping", "workload", "replica"
    )
    if not given["dry_run"]:
        refuse("goes with --dry-run", "as_json")
    if not given_flags("docker", "podman", "sing_img", "workload"):
        refuse("needs an image", "container_args", "force")
    if given["per_rank"]:
        refuse("does not go with --per-rank", *_FOR_DEVICES, *_FOR_RUNNERS)
        _run_rank(argv, given)
    elif given_flags(*_FOR_RUNNERS):
        advice = "To lease GPUs for one, put `gpuyard run --gpus N --` in front"
        refuse(f"does not go with an MPI job. {advice}", *_FOR_DEVICES)
        _run_mpi(argv, given)
    else:
        refuse("needs --runner-bin or --per-rank", "mapping", "visible", "mps")
        _run_on_devices(argv, given)


def _check_device_options(argv: tuple[str, ...], given: dict[str, Any]) -> None:
    for name, others in _CLASHES.items():
        for flag in given_flags(name):
            refuse(f"does not go with {flag}", *others)
    if not given["like"]:
        refuse("goes with --like", "max_slowdown")
    if not given["soft"]:
        refuse("goes with --soft", "sms")
    if not given["mem"]:
        refuse("needs --mem, the memory to reserve", "share")
    if not given_flags("mem", "profile", "like", "workload"):
        refuse("needs --mem, --profile or --like", "create", "soft")
    if "," in (given["device"] or ""):
        refuse("takes one --device", "share", "soft")
    if given["dry_run"]:
        refuse("does not go with --dry-run", "detach")
    if given["wait"] and argv and re.fullmatch(r"[0-9.]+(ms|s|min|m|h|d)?", argv[0]):
        raise click.UsageError(f"--wait takes no time here. Write --timeout {argv[0]} instead.")


def _device_run(argv: tuple[str, ...], given: dict[str, Any]) -> "DeviceRun":
    from gpuyard.run.choice import Request
    from gpuyard.run.containers.image import Container
    from gpuyard.run.start import DeviceRun

    demand = None
    if given["like"]:
        from gpuyard.profile.load import demand_of

        demand = demand_of(given["like"], given["max_slowdown"], given["mem"])
    request = Request(
        memory_bytes=given["mem"],
        demand=demand,
        named=given["device"],
        **{
            name: given[name]
            for name in ("profile", "gpus", "share", "each", "create", "soft", "sms")
        },
    )
    images = {"docker": given["docker"], "podman": given["podman"], "apptainer": given["sing_img"]}
    containers = (Container(*pair, given["container_args"]) for pair in images.items() if pair[1])
    container = next(containers, None)
    if not argv and not container:
        if given["detach"] or given["each"]:
            raise click.UsageError("Give the command after --, as in: gpuyard run -- python a.py")
        argv = (os.environ.get("SHELL") or "/bin/sh",)
    run = DeviceRun(argv=argv, request=request, container=container, sim=sim_for_jobs())
    if given["replica"]:
        from gpuyard.services.one_replica import as_replica

        return as_replica(chosen_node().host, run, given["replica"], _keep)
    return run


def _workload_run(argv: tuple[str, ...], given: dict[str, Any]) -> "DeviceRun":
    from gpuyard.services.one_replica import workload_run

    waits = bool(given["wait"] or given["timeout"])
    run = workload_run(
        chosen_node(), given["workload"], argv, given["soft"], waits, sim_for_jobs(), _keep
    )
    if run.container:
        arguments = (*run.container.arguments, *given["container_args"])
        return replace(run, container=run.container._replace(arguments=arguments))
    refuse("needs an image", "container_args", "force")
    return run


def _keep(claim: "socket.socket") -> None:
    click.get_current_context().with_resource(claim)


def _run_on_devices(argv: tuple[str, ...], given: dict[str, Any]) -> None:
    _check_device_options(argv, given)

    from gpuyard.host.job import dying_of_ctrl_c
    from gpuyard.run.detach import detach
    from gpuyard.run.start import preview, run_on_devices

    run = replace(
        _workload_run(argv, given) if given["workload"] else _device_run(argv, given),
        wait_s=given["timeout"] or (math.inf if given["wait"] else 0),
        time_s=given["time"],
        numbers=given["numbers"],
        force=given["force"],
    )
    if given["dry_run"]:
        from gpuyard.run.view import show_starts

        show_starts(preview(chosen_node(), run, say), bool(run.sim), given["as_json"])
        return
    chosen_node().release()  # a connection to the driver does not survive a fork
    settle = detach(say) if given["detach"] else lambda: None
    if run.terms.workload and given["workload"] and not argv:
        os.chdir(Path(given["workload"][: -len(run.terms.workload) - 1]).parent)
    with dying_of_ctrl_c():
        click.get_current_context().exit(run_on_devices(chosen_node(), run, say, settle))


def _run_mpi(argv: tuple[str, ...], given: dict[str, Any]) -> None:
    from gpuyard.host.job import replace_with
    from gpuyard.mpi.launch.order import choose_order, launch_in_order, plan_ranks
    from gpuyard.mpi.launch.view import rank_lines
    from gpuyard.run.view import show_command

    job, node = chosen_job(argv), chosen_node()
    order = choose_order(node, job, given["mapping"], given["dry_run"], say)
    launch, env = launch_in_order(job, order, given["mps"])
    if not given["dry_run"]:
        node.release()
        replace_with(launch, os.environ | env)
    ranks = plan_ranks(node, job, order, say)
    show_command(launch, env, rank_lines(ranks), {"ranks": ranks}, bool(job.sim), given["as_json"])


def _run_rank(argv: tuple[str, ...], given: dict[str, Any]) -> None:
    if not argv:
        raise click.UsageError("Give the rank's command after --.")

    from gpuyard.host.affinity import bind
    from gpuyard.host.job import replace_with
    from gpuyard.mpi.launch.per_rank import Capture, prepare_rank

    ranks, _, folder = (given["report"] or "").partition(":")
    launch, env, binding = prepare_rank(
        chosen_node(),
        argv,
        launcher=given["launcher"],
        mapping=given["mapping"],
        visible=given["visible"],
        image=given["sing_img"],
        container_args=given["container_args"],
        force=given["force"],
        capture=Capture(Path(folder), given["preload"], int(ranks)) if folder else None,
        warn=lambda message: say(f"warning: {message}."),
    )
    if sim := chosen_sim():
        env["GPUYARD_SIM"] = sim
    with ExitStack() as kept:
        if given["mps"]:
            from gpuyard.mpi.launch.shared_gpus import under_mps

            env = kept.enter_context(under_mps(chosen_node(), env, given["dry_run"]))
        if not given["dry_run"]:
            bind(binding.cpus, binding.numa)
            replace_with(launch, os.environ | env)
    from gpuyard.run.view import show_command

    more = {"gpu": binding.gpu, "cpus": binding.cpus, "numa": binding.numa, "nic": binding.nic}
    lines = [f"GPU {binding.gpu}, CPUs {list(binding.cpus)}, NIC {binding.nic or 'none'}"]
    show_command(launch, env, lines, more, bool(sim), given["as_json"])
