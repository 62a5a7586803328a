"""Many runs on few GPUs, while gpuyard's processes and the jobs are stopped and killed at random.

STORM_SEEDS=20 runs more storms. The seed fixes the commands and the signals, not the timing.
"""

import os
import random
import time
from contextlib import suppress
from pathlib import Path
from signal import SIGCONT, SIGHUP, SIGINT, SIGKILL, SIGSTOP, SIGTERM, SIGUSR1

import psutil
import pytest

from gpuyard.backend import open_node
from gpuyard.host.process_tree import is_alive
from gpuyard.host.socket_names import bound_names
from tests.jobs import on_the_gpus
from tests.nodes import node_file
from tests.servers import until

RUNS, AT_ONCE = 40, 8
SIGNALS = (SIGTERM, SIGINT, SIGHUP, SIGUSR1, SIGKILL, SIGSTOP, SIGSTOP, SIGCONT)
# The kernel's own lock on a file for the device tells if another job has it.
JOB = 'exec 9> "$GPUYARD_DEVICE"; flock -n {kind} 9 || echo >> twice; echo >> ran; {work}'
KINDS = (
    ((), "-x"),
    (("--device", "0"), "-x"),
    (("--time", "0.5s"), "-x"),
    (("--share", "--mem", "9G"), "-s"),
    (("--soft", "--mem", "9G"), "-s"),
)
WORK = ("true", "sleep 0.4", "sleep 1", "setsid sleep 0.8 &")


def marked_with(name, value):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            found += [process] * (process.environ().get(name) == value and is_alive(process))
    return found


@pytest.mark.parametrize("seed", range(int(os.environ.get("STORM_SEEDS", 1))))
def test_a_storm_of_signals_gives_no_device_twice_and_leaves_nothing(on, start, tmp_path, seed):
    yard, commands, blows = on(node_file(tmp_path, "a30", "a30")), *map(random.Random, [seed] * 2)
    runs, lost_a_keeper = [], set()

    def strike():
        number, chosen = blows.choice(SIGNALS), blows.choice(range(len(runs))[-AT_ONCE:])
        # The MPS daemon is no part of the storm.
        ours = [p for p in marked_with("RUN", f"{tmp_path}{chosen}") if p.cwd() == str(tmp_path)]
        victim = ours[blows.randrange(60) % len(ours)] if ours else None
        if victim and number == SIGKILL and "gpuyard" in victim.cmdline():
            if victim.pid != runs[chosen].pid and chosen in lost_a_keeper:
                return  # with both gone, only its CUDA processes keep a job's device
            lost_a_keeper.update([chosen] * (victim.pid != runs[chosen].pid))
        if victim:
            victim.send_signal(number)

    def continue_all():
        for process in marked_with("STORM", str(tmp_path)):
            with suppress(psutil.Error):
                process.resume()

    while len(runs) < RUNS:
        if sum(run.poll() is None for run in runs) < AT_ONCE:
            flags, kind = commands.choice(KINDS)
            script = JOB.format(kind=kind, work=commands.choice(WORK))
            env = os.environ | {"STORM": str(tmp_path), "RUN": f"{tmp_path}{len(runs)}"}
            argv = yard.argv("run", "--wait", *flags, "sh", "-c", script)
            runs.append(start(argv, cwd=tmp_path, env=env))
        time.sleep(0.1)
        with suppress(psutil.Error):
            strike()
        if blows.random() < 0.1:
            continue_all()
    continue_all()
    until(lambda: not marked_with("STORM", str(tmp_path)))
    assert len(Path(tmp_path, "ran").read_text()) > RUNS / 4
    assert not Path(tmp_path, "twice").exists()
    with open_node(yard.sim) as node:
        assert (bound_names(node.host), on_the_gpus(yard)) == (set(), [])
    assert not [said for run in runs if "has failed" in (said := run.stderr.read())]
