"""`gpuyard batch`."""

import signal
import sys
import time
from pathlib import Path

import click

from gpuyard.batch.count import MOST_JOBS
from gpuyard.cli.options import SIZE, chosen_node, json_option, sim_for_jobs
from gpuyard.ui.terminal import show_json, show_lines


@click.command("batch", epilog="Example: gpuyard batch sweep.txt")
@click.argument("file")
@click.option("--gpus", type=click.IntRange(min=1), metavar="N", help="Use at most this many.")
@click.option(
    "-j",
    "--jobs",
    type=click.IntRange(1, MOST_JOBS),
    metavar="N",
    help="Runs at once on each GPU, in place of measuring.",
)
@click.option("--mem", type=SIZE, help="Each run's memory, in place of measuring.")
@click.option("--background", is_flag=True, help="Use only what is idle, and give way.")
@click.option("--resume", is_flag=True, help="Skip the commands that have succeeded.")
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="For the logs and the record.  [default: FILE's name, with .runs]",
)
@json_option
def command(
    file: str,
    gpus: int | None,
    jobs: int | None,
    mem: int | None,
    background: bool,
    resume: bool,
    output: Path | None,
    as_json: bool,
) -> None:
    """Run each line of FILE as a shell command, as many at once as pays. `-` is standard input.

    It leases the free GPUs, measures the first runs, and shares each GPU through MPS. A run that
    fails for lack of memory, or by a neighbour's GPU fault, is started again with more room.
    """
    from gpuyard.batch.begin import run_batch
    from gpuyard.batch.lines import MOST_FILE_BYTES, parse_lines
    from gpuyard.batch.progress import Progress
    from gpuyard.batch.record import already_done, default_folder, open_record
    from gpuyard.batch.view import Summary, summary_json, summary_lines
    from gpuyard.batch.workflow import Options
    from gpuyard.host.caller import become_caller
    from gpuyard.host.files import read_text
    from gpuyard.host.signals import dying_of_ctrl_c

    become_caller()
    node, began = chosen_node(), time.monotonic()
    lines = parse_lines(read_text(file, MOST_FILE_BYTES), "the input" if file == "-" else file)
    folder, simulated = output or default_folder(file), node.host.simulated
    options = Options(gpus=gpus, jobs=jobs, mem=mem, background=background, sim=sim_for_jobs())
    with dying_of_ctrl_c(), open_record(folder, resume, node.host.name, simulated) as record:
        earlier = already_done(lines, record.earlier)
        to_run = [line for line in lines if line.number not in earlier]
        progress = Progress(len(to_run), len(earlier), folder)
        batch = run_batch(node, to_run, record, options, progress)
        progress.clear()
        if batch.error and not batch.results:
            raise batch.error
        seconds = time.monotonic() - began
        summary = Summary(lines, batch.results, earlier, batch.choices, folder, seconds, simulated)
        if as_json:
            show_json(summary_json(summary))
        else:
            show_lines(summary_lines(summary))
        if batch.error:
            raise batch.error
        if batch.signal == signal.SIGINT:
            sys.stdout.flush()
            raise KeyboardInterrupt
    if batch.signal:
        click.get_current_context().exit(128 + batch.signal)
    click.get_current_context().exit(1 if summary.failed or summary.not_ended else 0)
