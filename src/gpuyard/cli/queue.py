"""`gpuyard queue`."""

import time

import click

from gpuyard.cli.options import chosen_node, json_option
from gpuyard.host.leases import read_leases
from gpuyard.run.fairness.queue import queue_json
from gpuyard.run.fairness.view import queue_lines
from gpuyard.ui.terminal import host_label, show_json, show_lines


@click.group("queue", invoke_without_command=True, epilog="Example: gpuyard queue --json")
@json_option
@click.pass_context
def command(ctx: click.Context, as_json: bool) -> None:
    """Show who holds which device and for how long, and who waits."""
    if ctx.invoked_subcommand is None:
        node, now = chosen_node(), time.time()
        state = queue_json(node.gpus(), read_leases(node.host), now)
        if as_json:
            show_json({"simulated": node.host.simulated, **state})
        else:
            show_lines([host_label(node.host), *queue_lines(state, now)])


@command.command(epilog="Example: gpuyard queue cancel 4121")
@click.argument(
    "pids", nargs=-1, required=True, metavar="PID...", type=click.IntRange(1, 2**31 - 1)
)
def cancel(pids: tuple[int, ...]) -> None:
    """End your jobs or waits; as root, anyone's. A job gets SIGTERM, a grace, then SIGKILL."""
    from gpuyard.run.fairness.cancel import cancel as cancel_pids

    show_lines(cancel_pids(chosen_node().host, pids))
