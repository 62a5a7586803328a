"""The `gpuyard` command. Subcommands are imported only when they run."""

import keyword
import os
import sys
from importlib import import_module
from typing import Any

import click

from gpuyard import __version__
from gpuyard.metrics.sources import SOURCES

# Each name is a module of this package with a click command called `command`.
SECTIONS = {
    "See": {
        "status": "SM activity, verdict and users of each device (the default).",
        "dmon": "Stream counters, like dcgmi dmon.",
        "top": "A live view of the node.",
        "profile": "Measure a job, say why it wastes the GPU, size its slice.",
        "try": "Measure a job at the size of each slice that matters.",
        "report": "Explain or compare recordings, logs or a fleet.",
        "serve": "Export metrics to Prometheus.",
    },
    "Split": {
        "mig": "List, plan and change MIG partitions.",
        "fit": "Pack workloads onto the fewest GPUs.",
        "up": "Start, replace and keep the replicas of a workloads file.",
        "down": "Stop them.",
        "logs": "Show their output.",
    },
    "Place": {
        "topo": "Show links, CPUs and NICs.",
        "tune": "Map MPI ranks to GPUs by their traffic.",
        "run": "Run a job on the right GPU or slice, CPUs and NIC.",
        "batch": "Run a file of commands, as many at once as pays.",
        "queue": "Who holds what, and who waits; cancel a job.",
        "mps": "Hold the daemons of soft slices, as a service.",
    },
    "Cluster": {
        "kube": "Apply MIG configs from a Kubernetes node label.",
        "slurm": "Write and check Slurm's GRES files.",
    },
    "Help": {
        "doctor": "Find what is wrong with this node, and the fix.",
        "demo": "Walk through the whole loop on a simulated node.",
        "snapshot": "Describe this node in a file, for --sim.",
        "sim": "Load, hold, reboot or reset a simulated node.",
    },
}
_SUMMARIES = {name: text for section in SECTIONS.values() for name, text in section.items()}


def _is_smi_flag(word: str) -> bool:
    return word.partition("=")[0] in ("-L", "--list-gpus", "-mig", "--multi-instance-gpu")


class _LazyGroup(click.Group):
    def main(self, *args: Any, **options: Any) -> Any:
        # Left closed, a standard stream's number would go to the next file or lease that we open.
        for descriptor, name in enumerate(("stdin", "stdout", "stderr")):
            if getattr(sys, name) is None:
                os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
                os.set_inheritable(descriptor, True)
                setattr(sys, name, os.fdopen(descriptor, "w" if descriptor else "r"))
        return super().main(*args, **options)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_SUMMARIES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _SUMMARIES:
            return None
        module = f"{cmd_name}_" if keyword.iskeyword(cmd_name) else cmd_name
        command: click.Command = import_module(f"gpuyard.cli.{module}").command
        return command

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """nvidia-smi's `-L` and `-i 0 -mig 1` have no command in front. They belong to `mig`."""
        options = [param for param in self.params if isinstance(param, click.Option)]
        with_value = {flag for option in options if not option.is_flag for flag in option.opts}
        at = 0
        while at < len(args) and any(args[at].partition("=")[0] in one.opts for one in options):
            at += 2 if args[at] in with_value else 1
        if at < len(args) and args[at].startswith("-") and any(map(_is_smi_flag, args[at:])):
            args = [*args[:at], "mig", *args[at:]]
        return super().parse_args(ctx, args)

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        if args[0] not in _SUMMARIES and not ctx.resilient_parsing:
            from difflib import get_close_matches

            hint = "".join(f" Did you mean {n}?" for n in get_close_matches(args[0], _SUMMARIES, 1))
            ctx.fail(f"No such command {args[0]!r}.{hint}")
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, section in SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(name.ljust(8), text) for name, text in section.items()])

    def invoke(self, ctx: click.Context) -> Any:
        from gpuyard.model.errors import GpuyardError

        try:
            try:
                return super().invoke(ctx)
            finally:
                sys.stdout.flush()  # here, where a closed pipe or a full disk is handled
        except BrokenPipeError:
            raise  # click ends quietly, as `| head` expects
        except (GpuyardError, OSError) as error:
            from gpuyard.ui.terminal import say

            say(f"error: {error}")
            ctx.exit(error.exit_code if isinstance(error, GpuyardError) else 1)


@click.group(
    cls=_LazyGroup,
    invoke_without_command=True,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="Example: gpuyard --sim dgx-h100 status",
)
@click.option(
    "--sim",
    metavar="NAME|FILE",
    envvar="GPUYARD_SIM",
    help="Use a simulated node, such as dgx-h100, or a snapshot (GPUYARD_SIM).",
)
@click.option(
    "--read-only",
    is_flag=True,
    help="Refuse every change to real hardware or services (GPUYARD_READ_ONLY=1).",
)
@click.option(
    "--source",
    type=click.Choice(["auto", *SOURCES], case_sensitive=False),
    default="auto",
    envvar="GPUYARD_SOURCE",
    help="Where SM activity comes from (GPUYARD_SOURCE).",
)
@click.option("--json", "as_json", is_flag=True, hidden=True)
@click.version_option(__version__, message="gpuyard %(version)s")
@click.pass_context
def main(ctx: click.Context, /, as_json: bool, sim: str | None, **_node: object) -> None:
    """Get the whole GPU out of an NVIDIA node: measure, fit, partition, run."""
    named = os.environ.get("GPUYARD_SIM") if sim is None else sim  # click passes over an empty one
    if named is not None and not named.strip():
        raise click.UsageError(
            "--sim or GPUYARD_SIM is empty, as from an unset shell variable. Name a simulated "
            "node, or for the real one leave out the flag and unset the variable."
        )
    if ctx.invoked_subcommand is None:
        ctx.invoke(import_module("gpuyard.cli.status").command, as_json=as_json)
    elif as_json:
        raise click.UsageError("--json goes after the command.")
