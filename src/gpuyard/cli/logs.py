"""`gpuyard logs`."""

import sys
from contextlib import suppress

import click

from gpuyard.cli.options import chosen_node


@click.command("logs", epilog="Example: gpuyard logs workloads.yaml chat/0 --follow")
@click.argument("file")
@click.argument("name", required=False)
@click.option("-f", "--follow", is_flag=True, help="Go on showing new lines, until Ctrl-C.")
@click.option(
    "-n",
    "--tail",
    type=click.IntRange(0, 10**9),
    metavar="N",
    help="Only the last N lines of each.",
)
def command(file: str, name: str | None, follow: bool, tail: int | None) -> None:
    """Show the output of the replicas that `up` has started from FILE.

    NAME is a workload, such as chat, or one replica, such as chat/0.
    """
    from gpuyard.services.down import known_project, logs

    host = chosen_node().host
    with suppress(KeyboardInterrupt):
        for text in logs(host, known_project(host, file), name, tail, follow):
            sys.stdout.buffer.write(text.encode())
            sys.stdout.buffer.flush()
