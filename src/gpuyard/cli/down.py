"""`gpuyard down`."""

import click

from gpuyard.cli.options import chosen_node
from gpuyard.ui.terminal import host_label, say


@click.command("down", epilog="Example: gpuyard down workloads.yaml")
@click.argument("file")
def command(file: str) -> None:
    """Stop every replica of FILE. Each gets SIGTERM, a grace, then SIGKILL.

    Their logs and MIG slices stay.
    """
    from gpuyard.services.down import down, known_project

    host = chosen_node().host
    say(f"{host_label(host)}: {down(host, known_project(host, file), say)}")
