"""`gpuyard serve`."""

import threading
from pathlib import Path

import click

from gpuyard.cli.options import DURATION, INTERVAL, chosen_node
from gpuyard.flows.watch import Watch
from gpuyard.node.files import read_text
from gpuyard.node.signals import stop_on_signal
from gpuyard.observe.counters_file import DEFAULT_COUNTERS, parse_counters
from gpuyard.observe.history import History
from gpuyard.observe.sampler import FOR_VERDICT
from gpuyard.views.exporter import Exporter, parse_listen
from gpuyard.views.metrics import Exposition, missing_counters
from gpuyard.views.terminal import host_label, say


@click.command(
    "serve", epilog="Example: gpuyard serve --listen :9400 --record /var/lib/gpu-history"
)
@click.option("--listen", default="127.0.0.1:9400", show_default=True, metavar="HOST:PORT")
@click.option("-f", "--collectors", metavar="FILE", help="A counters file of dcgm-exporter.")
@click.option("--interval", type=INTERVAL, default="1s", show_default=True, help="Between samples.")
@click.option(
    "--record",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="Keep a history here, for `report DIR`.",
)
@click.option("--keep", type=DURATION, default="30d", show_default=True, help="How much history.")
def command(
    listen: str, collectors: str | None, interval: float, record: Path | None, keep: float
) -> None:
    """Serve /metrics and /health, with dcgm-exporter's names and SM activity on."""
    address, node = parse_listen(listen), chosen_node()
    counters = parse_counters(read_text(collectors), collectors) if collectors else DEFAULT_COUNTERS
    exposition = Exposition(node.host, node.driver_version(), counters)
    history = History(record, node.host, interval, keep, say) if record else None
    wanted = FOR_VERDICT | {counter.field.attribute for counter in counters.exported}
    with (
        stop_on_signal() as stop,
        Exporter(address, lambda: watch.outlook(), exposition.text) as server,
        Watch(node, interval, wanted, history.add if history else None) as watch,
    ):
        watch.first_sample.wait(8)
        threading.Thread(target=server.serve_forever, args=(None,), daemon=True).start()
        for line in missing_counters(counters, watch.outlook().sample):
            say(line)
        say(f"Serving {host_label(node.host)} at {server.url}")
        stop.wait()
    if history:
        history.flush()
