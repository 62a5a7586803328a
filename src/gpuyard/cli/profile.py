"""`gpuyard profile`."""

import os
from pathlib import Path

import click

from gpuyard.cli.options import (
    INTERVAL,
    TIME_LIMIT,
    chosen_node,
    json_option,
    rate_options,
    sim_for_jobs,
    sizing_options,
)


@click.command(
    "profile",
    context_settings={"allow_interspersed_args": False},
    epilog="Example: gpuyard profile -o chat.jsonl -- python serve.py",
)
@click.option("-o", "--output", type=click.Path(path_type=Path), help="Keep the recording here.")
@click.option(
    "--pid", type=click.IntRange(1, 2**31 - 1), metavar="PID", help="Follow a running process."
)
@click.option("--device", help="Record these devices, whoever uses them.")
@click.option("--duration", metavar="DURATION", help="Stop after this long. It ends a COMMAND.")
@click.option(
    "--interval", type=INTERVAL, default="0.25s", show_default=True, help="Between samples."
)
@click.option(
    "--lines", is_flag=True, help="Name the lines at which the GPU waits, and the kernels."
)
@rate_options
@sizing_options
@json_option
@click.argument("argv", nargs=-1, metavar="[-- COMMAND...]", type=click.UNPROCESSED)
def command(
    output: Path | None,
    pid: int | None,
    device: str | None,
    duration: str | None,
    interval: float,
    lines: bool,
    rate: str | None,
    metrics: str | None,
    max_slowdown: float,
    mem: int | None,
    as_json: bool,
    argv: tuple[str, ...],
) -> None:
    """Measure a job, say why it wastes the GPU, and name the smallest slice that serves.

    The job runs untouched, and profile exits as it did. With --json its output goes to stderr.
    """
    if bool(argv) + (pid is not None) + (device is not None) != 1:
        raise click.UsageError("Give one of: -- COMMAND, --pid, or --device.")
    if rate is not None and not argv:
        raise click.UsageError("--rate reads a COMMAND's output. For a running job, use --metrics.")
    if lines and not argv:
        raise click.UsageError(
            "--lines needs a COMMAND, which it traces from its start. Inside a program or a "
            "notebook, use gpuyard.record."
        )
    context = click.get_current_context()
    option = next(one for one in context.command.params if one.name == "duration")
    duration_s = (TIME_LIMIT if argv else INTERVAL).convert(duration, option, context)

    from gpuyard.host.job import STDERR
    from gpuyard.model.errors import GpuyardError
    from gpuyard.profile.analysis import analyse
    from gpuyard.profile.rates import checked_rate_options
    from gpuyard.profile.record import has_result, profile_devices, profile_job, profile_process
    from gpuyard.profile.recording.output import recording_to
    from gpuyard.profile.recording.rank_files import own_file
    from gpuyard.profile.recording.recorder import Recorder
    from gpuyard.profile.view import report_parts
    from gpuyard.ui.terminal import say, show, show_json

    node, rates = chosen_node(), checked_rate_options(rate, metrics)
    path = own_file(output, say) if output else None
    with recording_to(path, say) as file, Recorder(node, file, interval, say, lines) as recorder:
        if not argv and duration is None:
            say("Recording. Ctrl-C ends it and prints the report.")
        if pid is not None:
            run = profile_process(recorder, pid, duration_s, rates, say)
        elif device is not None:
            run = profile_devices(recorder, device, duration_s, rates, say)
        else:
            sim = sim_for_jobs()
            env = {**os.environ, "GPUYARD_SIM": sim} if sim else os.environ
            run = profile_job(
                recorder, argv, env, STDERR if as_json else None, duration_s, rates, say
            )
        report = analyse(run, max_slowdown, mem)
        if file and has_result(run, report):
            file.keep()
    if as_json:
        show_json(report)
    else:
        show(*report_parts(report))
    if file and file.failure and not argv:
        raise GpuyardError(f"{file.failure} The report above is complete.")
    context.exit(report.exit_code or 0)
