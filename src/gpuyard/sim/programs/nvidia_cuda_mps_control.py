"""An MPS control daemon that is a file in its pipe folder.

As with the real one, the file stays after `quit`: it is then empty. It also drops a question
that comes beside another. The folder's `control.log` lists the commands that it was given, and
`server` is a link to its server in the node's /proc.

The real one answers in milliseconds, and every job's start and end asks it. So this runs with no
site packages, and leaves all but the commonest questions to `sim/mps_daemon.py`.
"""

import fcntl
import os
import sys


def main(folder: str, *flags: str) -> int:
    """Start with -d; or else read commands from standard input."""
    pipes = os.environ["CUDA_MPS_PIPE_DIRECTORY"]
    control, log = f"{pipes}/control", f"{pipes}/control.log"
    if "-d" in flags:
        with open(control, "w") as file:
            file.write(os.environ["CUDA_VISIBLE_DEVICES"])
        return 0
    is_only_asker = False
    for line in sys.stdin:
        if not (os.path.exists(control) and os.path.getsize(control)):
            print("Cannot find MPS control daemon process", file=sys.stderr)
            return 1
        if line.startswith("get_") and not (is_only_asker := is_only_asker or _locks(control)):
            print("Cannot send command to MPS control daemon process", file=sys.stderr)
            return 1
        if os.access(log, os.W_OK):
            with open(log, "a") as file:
                file.write(line)
        _obey(folder, pipes, *line.split())
    return 0


def _locks(path: str) -> bool:
    """The lock lasts until this process ends."""
    try:
        fcntl.flock(os.open(path, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _obey(folder: str, pipes: str, command: str, *arguments: str) -> None:
    server = os.readlink(f"{pipes}/server") if os.path.isdir(f"{pipes}/server") else None
    if command == "get_server_list":
        print(f"{os.path.basename(server)}\n" if server else "", end="", flush=True)
    elif command != "get_client_list" or os.path.exists(f"{pipes}/has-had-clients"):
        daemon = [sys.executable, "-m", "gpuyard.sim.mps_daemon", folder, pipes, command]
        os.spawnv(os.P_WAIT, sys.executable, [*daemon, *arguments])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
