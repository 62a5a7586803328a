"""Recording a job, a running process, or devices."""

import math
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

from gpuyard.host.ending import end_processes
from gpuyard.host.job import STDERR, run_job
from gpuyard.host.process_tree import ProcessTree, tree
from gpuyard.host.signals import stop_on_signal
from gpuyard.model.device_name import find_devices
from gpuyard.model.errors import BadInput
from gpuyard.model.gpu import usable_devices
from gpuyard.model.tell import Tell
from gpuyard.model.visible import allowed_devices
from gpuyard.profile.analysis import Report, devices_used
from gpuyard.profile.lines.session import Session
from gpuyard.profile.rates import RateMeter, RateOptions
from gpuyard.profile.recording.recorder import Recorder
from gpuyard.profile.recording.records import Throughput
from gpuyard.profile.recording.series import Run


def profile_job(
    recorder: Recorder,
    argv: Sequence[str],
    env: Mapping[str, str],
    stdout: int | None,
    duration_s: float | None,
    rates: RateOptions,
    tell: Tell,
) -> Run:
    """Run a command to its end, or end it after `duration_s`. It outlives a failed recording."""
    gpus = recorder.node.gpus()
    try:
        visible = allowed_devices(gpus, env)
    except BadInput:  # the job may set a value of its own, or name a container's devices
        visible = usable_devices(gpus)
    recorder.begin("job", argv, visible)
    meter, stopped = RateMeter(rates), threading.Event()
    session = Session(recorder) if recorder.traced else None
    collect = session.collect if session else lambda: None

    def watch(pid: int, ended: threading.Event) -> None:
        deadline = time.monotonic() + (duration_s or math.inf)
        recorder.follow(ProcessTree(pid).has, ended, lambda: time.monotonic() < deadline)
        if duration_s and not ended.wait(max(0, deadline - time.monotonic())):
            stopped.set()
            collect()
            end_processes(recorder.node.host, lambda: tree(pid))

    with ExitStack() as stack:
        stack.enter_context(meter.scraping())
        stderr = None
        if session:
            env = stack.enter_context(session).env_for(env)
        if rates.pattern:  # only then is its output a pipe, which Python would hold back
            env = {**env, "PYTHONUNBUFFERED": "1"}
            stdout = stack.enter_context(meter.reading(stdout or 1))
            stderr = stack.enter_context(meter.reading(STDERR))
        code = run_job(argv, env, watch, stdout, stderr=stderr, on_signal=collect)
    return recorder.end(
        None if stopped.is_set() else code, stopped.is_set(), _throughput(meter, rates, tell)
    )


def profile_process(
    recorder: Recorder, pid: int, duration_s: float | None, rates: RateOptions, tell: Tell
) -> Run:
    """Follow a running process and its children, until it ends, `duration_s` passes or Ctrl-C."""
    followed, devices = ProcessTree(pid), usable_devices(recorder.node.gpus())
    visible = followed.is_running()  # from a container, the driver's pids are not
    if not visible and all(p.pid != pid for device in devices for p in device.processes or ()):
        raise BadInput(f"there is no process {pid}. `gpuyard status` lists those on a GPU.")
    recorder.begin("process", ["pid", str(pid)], devices)
    meter = RateMeter(rates)
    with _until(duration_s) as stop, meter.scraping():
        recorder.follow(followed.has, stop, followed.is_running if visible else lambda: True)
    return recorder.end(None, throughput=_throughput(meter, rates, tell))


def profile_devices(
    recorder: Recorder, names: str, duration_s: float | None, rates: RateOptions, tell: Tell
) -> Run:
    """Record devices, whoever uses them. A GPU under MIG stands for its MIG devices."""
    gpus = recorder.node.gpus()
    named = find_devices(names, gpus)
    devices = [d for d in usable_devices(gpus) if any(whole.contains(d) for whole in named)]
    if not devices:
        raise BadInput(f"nothing can run on {names}. `gpuyard doctor` says why.")
    recorder.begin("device", (), devices)
    meter = RateMeter(rates)
    with _until(duration_s) as stop, meter.scraping():
        recorder.follow(lambda pid: False, stop)
    return recorder.end(None, throughput=_throughput(meter, rates, tell))


def has_result(run: Run, report: Report) -> bool:
    """Whether a run is worth an earlier recording. A job must have used a GPU, and ended well."""
    if run.header.subject != "job":
        return bool(report.devices)
    # Where its processes cannot be told, work is its own only if nobody was there before it.
    alone = not any(series.peak("other_processes") for series in devices_used(run))
    stirred = any(device.verdict != "idle" for device in report.devices)
    return (report.attributed or (stirred and alone)) and not report.exit_code


def _throughput(meter: RateMeter, rates: RateOptions, tell: Tell) -> Throughput | None:
    throughput = meter.throughput()
    if any(rates) and throughput is None:
        tell(f"warning: its throughput is unknown: {meter.why_none}.")
    return throughput


@contextmanager
def _until(duration_s: float | None) -> Iterator[threading.Event]:
    with stop_on_signal() as stop:
        timer = threading.Timer(duration_s or threading.TIMEOUT_MAX, stop.set)
        timer.start()
        try:
            yield stop
        finally:
            timer.cancel()
