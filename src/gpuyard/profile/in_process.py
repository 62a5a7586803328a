"""`gpuyard.record`: recording a block of the program that calls it."""

import os
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from gpuyard.driver.node import Node
from gpuyard.host.process_tree import ProcessTree
from gpuyard.model.arguments import require_sizing
from gpuyard.model.errors import GpuyardError
from gpuyard.model.gpu import usable_devices
from gpuyard.profile.analysis import Report, analyse
from gpuyard.profile.lines.profilers import ProfilerWatch
from gpuyard.profile.lines.session import Session
from gpuyard.profile.record import has_result
from gpuyard.profile.recording.output import Output, recording_to
from gpuyard.profile.recording.recorder import Recorder

_INTERVAL_S = 0.25
_one_at_a_time = threading.Lock()


class Recording:
    """What `gpuyard.record` gives."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def report(self, *, max_slowdown: float = 1.2, memory_bytes: int | None = None) -> Report:
        """Of the block, or of as much of it as has run."""
        require_sizing(max_slowdown, memory_bytes)
        return analyse(self._recorder.so_far(), max_slowdown, memory_bytes)


@contextmanager
def record_block(node: Node, path: Path | None, lines: bool) -> Iterator[Recording]:
    """A block that raises, as on Ctrl-C, still has its recording."""
    if not _one_at_a_time.acquire(blocking=False):
        raise GpuyardError("this process is being recorded already. End that block first.")
    with ExitStack() as stack:
        stack.callback(_one_at_a_time.release)
        file = stack.enter_context(recording_to(path, warnings.warn))
        recorder = stack.enter_context(Recorder(node, file, _INTERVAL_S, warnings.warn, lines))
        recorder.begin("job", (), usable_devices(node.gpus()))
        stack.callback(_end, recorder, file)
        watch = None
        if lines:
            session = stack.enter_context(Session(recorder, threading.get_ident()))
            watch = stack.enter_context(closing(ProfilerWatch(session.step_aside)))
            watch.wrap_imported()

        def goes_on() -> bool:
            if watch:
                watch.wrap_imported()
            return True

        stop = threading.Event()
        follows = threading.Thread(
            target=recorder.follow,
            args=(ProcessTree(pid := os.getpid()).has, stop, goes_on),
            daemon=True,  # or a block that ends in an atexit handler would be waited for first
        )
        follows.start()
        stack.callback(follows.join)
        stack.callback(stop.set)
        try:
            yield Recording(recorder)
        finally:
            # A forked child leaves it to its parent. One that is never left is kept unended.
            if os.getpid() != pid or sys.is_finalizing():
                stack.pop_all()


def _end(recorder: Recorder, file: Output | None) -> None:
    run = recorder.end(None)
    if file and has_result(run, analyse(run, with_phases=False)):
        file.keep()
