"""`gpuyard queue`."""

import re
import time

import click

from gpuyard.cli.options import chosen_node, json_option
from gpuyard.host.leases import read_leases
from gpuyard.run.fairness.queue import queue_json
from gpuyard.run.fairness.view import queue_lines
from gpuyard.services.records import failed_replicas
from gpuyard.ui.terminal import host_label, plain, show_json, show_lines


@click.group("queue", invoke_without_command=True, epilog="Example: gpuyard queue --json")
@json_option
@click.pass_context
def command(ctx: click.Context, as_json: bool) -> None:
    """Show who holds which device and for how long, and who waits."""
    if ctx.invoked_subcommand is None:
        node, now = chosen_node(), time.time()
        state = queue_json(node.gpus(), read_leases(node.host), now)
        state["failed"] = [
            {"workload": one.workload, "replica": one.replica, "file": one.file, "why": str(one)}
            | {"ended": one.ended, "exit_code": one.exit_code}
            for one in failed_replicas(node.host)
        ]
        if as_json:
            show_json({"simulated": node.host.simulated, **state})
        else:
            show_lines([host_label(node.host), *queue_lines(state, now)])


@command.command(epilog="Example: gpuyard queue cancel 4121 chat/0")
@click.argument("targets", nargs=-1, required=True, metavar="PID|REPLICA...")
def cancel(targets: tuple[str, ...]) -> None:
    """End your jobs or waits; as root, anyone's. A job gets SIGTERM, a grace, then SIGKILL.

    A REPLICA is such as chat/0, or chat for all of that workload. It is not started again.
    """
    from gpuyard.run.fairness.cancel import cancel as cancel_all

    named = [int(one) if re.fullmatch("[0-9]{1,10}", one) else one for one in targets]
    show_lines(map(plain, cancel_all(chosen_node().host, named)))
