"""`run` for one job on leased devices: from its options to a `Job`."""

import math
import os
import re
from dataclasses import replace
from typing import Any

import click
from msgspec import structs

from gpuyard.cli.mpi_options import given_flags, refuse
from gpuyard.cli.options import chosen_node, sim_for_jobs
from gpuyard.host.signals import dying_of_ctrl_c
from gpuyard.run.containers.image import Container
from gpuyard.run.detach import detach
from gpuyard.run.job import Job
from gpuyard.run.request import Background, Carved, Exclusive, Request, Reserved, Soft
from gpuyard.run.start import preview, run_to_end
from gpuyard.ui.terminal import say

# Each option, and those that it cannot go with.
_CLASHES = {
    "profile": ("like", "gpus", "share"),
    "device": ("gpus", "create"),
    "gpus": ("share", "create", "each"),
    "share": ("create", "each", "like"),
    "soft": ("share", "gpus", "create", "each"),
    "background": ("profile", "like", "gpus", "soft", "share", "create", "each", "workload"),
    "workload": (
        *("mem", "profile", "like", "device", "gpus", "share", "create", "each", "sms", "replica"),
        *("docker", "podman", "sing_img"),
    ),
    "replica": ("each",),
    "create": ("each",),
    "docker": ("podman", "sing_img"),
    "podman": ("sing_img",),
}


def run_on_devices(argv: tuple[str, ...], given: dict[str, Any]) -> None:
    """Exit as the job does."""
    _check_options(argv, given)
    context = click.get_current_context()
    job = _workload_job(argv, given) if given["workload"] else _job(argv, given)
    for claim in job.claims:
        context.with_resource(claim)
    job = replace(
        job,
        wait_s=given["timeout"] or (math.inf if given["wait"] else 0),
        time_s=given["time"],
        park_after_s=given["park_after"] or job.park_after_s,
        terms=structs.replace(
            job.terms, detached=given["detach"], lends=given["lend"] or job.terms.lends
        ),
        numbers=given["numbers"],
        force=given["force"],
        typed_words=0 if job.container else len(argv),
    )
    if given["dry_run"]:
        from gpuyard.run.view import show_specs

        show_specs(preview(chosen_node(), job, say), bool(job.sim), given["as_json"])
        return
    chosen_node().release()  # a connection to the driver does not survive a fork
    settle = detach(job.argv, say) if given["detach"] else lambda: None
    with dying_of_ctrl_c():
        context.exit(run_to_end(chosen_node(), job, say, settle))


def _check_options(argv: tuple[str, ...], given: dict[str, Any]) -> None:
    for name, others in _CLASHES.items():
        for flag in given_flags(name):
            refuse(f"does not go with {flag}", *others)
    if not given["like"]:
        refuse("goes with --like", "max_slowdown")
    if not given["soft"]:
        refuse("goes with --soft", "sms")
    if not given["mem"]:
        refuse("needs --mem, the memory to reserve", "share")
        refuse("needs --mem, the most memory that the job takes", "background")
    if not given_flags("mem", "profile", "like", "workload"):
        refuse("needs --mem, --profile or --like", "create", "soft")
    if "," in (given["device"] or ""):
        refuse("takes one --device", "share", "soft", "background")
    if given["dry_run"]:
        refuse("does not go with --dry-run", "detach")
    if given["wait"] and argv and re.fullmatch(r"[0-9.]+(ms|s|min|m|h|d)?", argv[0]):
        raise click.UsageError(f"--wait takes no time here. Write --timeout {argv[0]} instead.")


def _request(given: dict[str, Any]) -> Request:
    size = {"memory_bytes": given["mem"], "profile": given["profile"]}
    if given["like"]:
        from gpuyard.profile.load import demand_of

        size["demand"] = demand_of(given["like"], given["max_slowdown"], given["mem"])
    if given["create"]:
        return Carved(**size)
    if given["background"]:
        return Background(least_bytes=given["mem"], named=given["device"])
    if given["share"]:
        return Reserved(least_bytes=given["mem"], named=given["device"])
    if given["soft"]:
        return Soft(**size, named=given["device"], sms=given["sms"])
    return Exclusive(**size, named=given["device"], gpus=given["gpus"], each=given["each"])


def _job(argv: tuple[str, ...], given: dict[str, Any]) -> Job:
    images = {"docker": given["docker"], "podman": given["podman"], "apptainer": given["sing_img"]}
    containers = (Container(*pair, given["container_args"]) for pair in images.items() if pair[1])
    container = next(containers, None)
    if not argv and not container:
        if given["detach"] or given["each"]:
            raise click.UsageError("Give the command after --, as in: gpuyard run -- python a.py")
        argv = (os.environ.get("SHELL") or "/bin/sh",)
    job = Job(argv=argv, request=_request(given), container=container, sim=sim_for_jobs())
    if given["replica"]:
        from gpuyard.services.one_replica import as_replica, as_unit

        job = as_replica(chosen_node().host, job, given["replica"], given["project"])
        if given["unit_restart"]:
            return as_unit(job, given["unit_restart"], given["unit_ready"], given["unit_crowd"])
    return job


def _workload_job(argv: tuple[str, ...], given: dict[str, Any]) -> Job:
    from gpuyard.services.one_replica import workload_job

    waits = bool(given["wait"] or given["timeout"])
    job = workload_job(chosen_node(), given["workload"], argv, given["soft"], waits, sim_for_jobs())
    if job.container:
        arguments = (*job.container.arguments, *given["container_args"])
        return replace(job, container=job.container._replace(arguments=arguments))
    refuse("needs an image", "container_args", "force")
    return job
