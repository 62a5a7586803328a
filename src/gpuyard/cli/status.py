"""`gpuyard status`."""

import click

from gpuyard.cli.options import chosen_node, json_option


@click.command("status", epilog="Example: gpuyard status --json")
@json_option
def command(as_json: bool) -> None:
    """Show each GPU and MIG device: GPU-Util beside SM activity, a verdict, and who is on it."""
    from gpuyard.driver.gpm_window import open_windows

    node = chosen_node()
    # Most of this command is the wait for the counters' refresh. All below happens during it.
    windows = open_windows(node.handles())

    from gpuyard.host.occupants import Occupancy
    from gpuyard.metrics.health import FOR_HEALTH
    from gpuyard.metrics.sampler import FOR_VERDICT, Sampler
    from gpuyard.status.view import status_json, status_lines
    from gpuyard.ui.terminal import show_json, show_lines

    with Sampler(node, wanted=FOR_VERDICT | FOR_HEALTH, windows=windows) as sampler:
        occupancy = Occupancy(node.host)
        occupancy.refresh()
        state = (node.host, node.driver_version(), sampler.settled_sample(), occupancy)
    if as_json:
        show_json(status_json(*state))
    else:
        show_lines(status_lines(*state))
