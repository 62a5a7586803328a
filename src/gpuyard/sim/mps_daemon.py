"""What the commands of the simulated MPS control daemon change. Its server is a made-up process."""

import sys
import time
from pathlib import Path

from gpuyard.model.units import MIB
from gpuyard.sim import mig_rules, proc
from gpuyard.sim.state import SimJob, State, Store

_SERVER = "nvidia-cuda-mps-server"
_SERVER_BYTES = 66 * MIB


def obey(folder: str, pipe_folder: str, command: str, *arguments: str) -> None:
    """On the node in `folder`."""
    store, pipes = Store(Path(folder)), Path(pipe_folder)

    def members(servers: bool) -> list[int]:
        jobs = (job for job in store.read().jobs if job.mps == str(pipes))
        pids = {job.pid for job in jobs if proc.is_alive(store.root, job.pid)}
        return sorted(pid for pid in pids if (pid >= proc.FIRST_MADE_UP_PID) == servers)

    if command == "get_client_list":
        for pid in members(servers=False):
            print(pid)
    elif command == "start_server":
        if not members(servers=True):
            with store.edit() as state:
                _start_server(store, state, pipes)
        (pipes / "server").unlink(missing_ok=True)
        (pipes / "server").symlink_to(store.root / "proc" / str(members(servers=True)[0]))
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
    obey(*sys.argv[1:])
