"""`gpuyard snapshot`."""

import click

from gpuyard.cli.options import chosen_node, json_option
from gpuyard.ui.terminal import host_label, say, show_json


@click.command("snapshot", epilog="Example: gpuyard snapshot > node.yaml; gpuyard --sim node.yaml")
@click.option("-o", "--output", metavar="FILE", help="Write here, not to stdout.")
@json_option
def command(output: str | None, as_json: bool) -> None:
    """Describe this node in a file for --sim, to rehearse a change or to report a bug.

    It holds the host's name, GPU UUIDs, layouts and which devices are busy, but no user or command.
    """
    from gpuyard.doctor.snapshot import snapshot, snapshot_text
    from gpuyard.formats.file_kinds import SNAPSHOT
    from gpuyard.host.files import require_outputs, write_whole

    if output and as_json:
        raise click.UsageError("--json prints to stdout; leave out -o.")
    require_outputs((output, SNAPSHOT))
    node = chosen_node()
    description, notes = snapshot(node)
    for note in notes:
        say(f"warning: {note}")
    description["simulated"] = node.host.simulated
    text = f"# A snapshot of {host_label(node.host)}\n{snapshot_text(description)}"
    if as_json:
        show_json(description)
    elif output:
        write_whole(output, text)
    else:
        print(text, end="")
