"""`gpuyard top`."""

import sys

import click

from gpuyard.cli.options import INTERVAL, chosen_node
from gpuyard.model.errors import BadInput


@click.command("top", epilog="Example: gpuyard top --interval 0.5s")
@click.option("--interval", type=INTERVAL, default="1s", show_default=True, help="Between samples.")
def command(interval: float) -> None:
    """Watch activity, MIG slots, processes and verdicts, live."""
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise BadInput("top needs a terminal. In a pipe or a log, use `gpuyard status` or `dmon`.")
    from gpuyard.host.occupants import Occupancy
    from gpuyard.metrics.health import FOR_HEALTH
    from gpuyard.metrics.monitor import Monitor
    from gpuyard.metrics.sampler import FOR_VERDICT
    from gpuyard.top.app import Top
    from gpuyard.ui.terminal import host_label

    node = chosen_node()
    with Monitor(node, interval, FOR_VERDICT | FOR_HEALTH) as monitor:
        Top(host_label(node.host), monitor.state, Occupancy(node.host), interval).run()
