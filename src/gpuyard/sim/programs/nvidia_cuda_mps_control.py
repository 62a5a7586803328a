"""An MPS control daemon that is a file in its pipe folder, with a made-up process as its server.

As with the real one, the file stays after `quit`: it is then empty. It also drops a question
that comes beside another. The folder's `control.log` lists the commands that it was given.
"""

import fcntl
import os
import sys
import time
from functools import cache
from pathlib import Path

from gpuyard.model.units import MIB
from gpuyard.sim import mig_rules, proc
from gpuyard.sim.job import daemon_answers
from gpuyard.sim.state import SimJob, State, Store

_SERVER = "nvidia-cuda-mps-server"
_SERVER_BYTES = 66 * MIB


def main(folder: str, *flags: str) -> int:
    """Start with -d; or else read commands from standard input."""
    store, pipes = Store(Path(folder)), Path(os.environ["CUDA_MPS_PIPE_DIRECTORY"])
    if "-d" in flags:
        (pipes / "control").write_text(os.environ["CUDA_VISIBLE_DEVICES"])
        return 0
    for line in sys.stdin:
        if not daemon_answers(pipes):
            print("Cannot find MPS control daemon process", file=sys.stderr)
            return 1
        if line.startswith("get_") and not _is_only_asker(pipes):
            print("Cannot send command to MPS control daemon process", file=sys.stderr)
            return 1
        if os.access(pipes / "control.log", os.W_OK):
            with open(pipes / "control.log", "a") as log:
                log.write(line)
        _obey(store, pipes, *line.split())
    return 0


@cache
def _is_only_asker(pipes: Path) -> bool:
    """The lock lasts until this process ends."""
    try:
        fcntl.flock(os.open(pipes / "control", os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _obey(store: Store, pipes: Path, command: str, *arguments: str) -> None:
    def members(servers: bool) -> list[int]:
        jobs = (job for job in store.read().jobs if job.mps == str(pipes))
        pids = {job.pid for job in jobs if proc.is_alive(store.root, job.pid)}
        return sorted(pid for pid in pids if (pid >= proc.FIRST_MADE_UP_PID) == servers)

    if command in ("get_server_list", "get_client_list"):
        for pid in members(servers=command == "get_server_list"):
            print(pid)
    elif command == "start_server" and not members(servers=True):
        with store.edit() as state:
            _start_server(store, state, pipes)
    elif command == "terminate_client":
        with store.edit() as state:
            state.jobs = [job for job in state.jobs if job.pid != int(arguments[1])]
        print(0)
    elif command == "quit":
        (pipes / "control").write_text("")
        while members(servers=False):  # the real one waits for its clients too
            time.sleep(0.1)
        with store.edit() as state:
            for pid in members(servers=True):
                proc.remove(store.root, pid)
            state.jobs = [job for job in state.jobs if job.mps != str(pipes)]


def _start_server(store: Store, state: State, pipes: Path) -> None:
    uuids = (pipes / "control").read_text().split(",")
    places: list[tuple[int, int | None, int | None]] = []
    for gpu in state.gpus:
        if gpu.uuid in uuids and not gpu.mig:
            places.append((gpu.index, None, None))
        for instance, compute in mig_rules.mig_devices(gpu):
            if mig_rules.mig_uuid(gpu, instance, compute) in uuids:
                places.append((gpu.index, instance.gi, compute.ci))
    pid = proc.add_made_up(store.root, _SERVER, {gpu for gpu, _, _ in places})
    state.jobs += [
        SimJob(
            pid=pid,
            gpu=gpu,
            gi=gi,
            ci=ci,
            kind="idle",
            memory_bytes=_SERVER_BYTES,
            since=time.time(),
            mps=str(pipes),
        )
        for gpu, gi, ci in places
    ]


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
