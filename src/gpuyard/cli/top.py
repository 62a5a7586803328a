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
    from gpuyard.flows.watch import Watch
    from gpuyard.observe.sampler import FOR_VERDICT
    from gpuyard.views.terminal import host_label
    from gpuyard.views.top.app import Top

    node = chosen_node()
    with Watch(node, interval, FOR_VERDICT) as watch:
        Top(host_label(node.host), watch.outlook, interval).run()
