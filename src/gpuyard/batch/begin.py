"""`batch`, from its lines and options to the loop that runs them."""

import select
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from gpuyard.batch.backlog import Backlog
from gpuyard.batch.leasing import Leaser
from gpuyard.batch.lines import Line
from gpuyard.batch.progress import Progress
from gpuyard.batch.record import Record
from gpuyard.batch.workflow import Batch, Options, Upshot
from gpuyard.driver.node import Node
from gpuyard.host.socket_names import connect, listen
from gpuyard.model.errors import BadInput, GpuyardError
from gpuyard.model.tell import Tell
from gpuyard.model.units import format_size
from gpuyard.run.preload import built_library

_RETRY_S = 0.25


def run_batch(
    node: Node, lines: Sequence[Line], record: Record, options: Options, progress: Progress
) -> Upshot:
    """Until every run has ended, or the batch is stopped. Nothing of it is left."""
    if not lines:
        return Upshot()
    may_share, tell = len(lines) > 1 and options.jobs != 1, progress.tell
    has_caps = may_share or bool(options.mem)
    library = _library(tell) if has_caps else None
    with _claimed(node, record, tell) as claim:
        leaser = Leaser(node, options.background, has_caps, library, options.sim, claim, tell)
        largest_bytes = leaser.largest_bytes(leaser.devices)
        if options.mem and options.mem > largest_bytes:
            most = format_size(max(0, largest_bytes))
            raise BadInput(f"--mem is over the {most} that a run can have here. Ask for less.")
        progress.begin(may_share, options.background)
        backlog = Backlog(lines, largest_bytes, options.mem, options.background)
        if backlog.held_back:
            tell(
                "Each `wait` holds later lines back until all before it have ended. Remove those "
                "that only limit how many run at once."
            )
        return Batch(leaser, backlog, record, options, progress).run()


def _library(tell: Tell) -> Path | None:
    try:
        return built_library()
    except GpuyardError as error:
        tell(f"warning: {error}\nSo a first run stays alone, and the work of several is unknown.")
        return None


@contextmanager
def _claimed(node: Node, record: Record, tell: Tell) -> Iterator[socket.socket]:
    """The keepers hold this too, so a line is not started while a killed batch still ends it."""
    name, told = f"batch/{record.identity}", False
    while not (claim := listen(node.host, name)):
        if not told:
            told = True
            tell("Waiting for the runs of the earlier batch to end.")
        if connection := connect(node.host, name):
            with connection:
                select.select([connection], [], [])
        else:
            time.sleep(_RETRY_S)
    with claim[0]:
        yield claim[0]
