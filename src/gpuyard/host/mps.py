"""Talking to an MPS control daemon, which is known by the folder of its pipes."""

import os
import subprocess
from collections.abc import Iterable
from contextlib import suppress
from hashlib import blake2b
from pathlib import Path

import psutil

from gpuyard.host.host import Host
from gpuyard.host.socket_names import in_turn

CONTROL = "nvidia-cuda-mps-control"
PIPES = "CUDA_MPS_PIPE_DIRECTORY"
_LIMIT_S = 10


def ask(host: Host, folder: Path, *commands: str) -> str | None:
    """The daemon's answer, or None where there is no daemon, or it hangs.

    Those who ask take turns: of commands that come at once it drops half, some with no error.
    """
    program = host.program(CONTROL)
    if program is None or not os.path.exists(folder / "control"):
        return None
    try:
        with in_turn(host, f"mps/{blake2b(bytes(folder), digest_size=8).hexdigest()}", _LIMIT_S):
            done = subprocess.run(
                program,
                input="".join(f"{command}\n" for command in commands),
                env=os.environ | {PIPES: str(folder)},
                capture_output=True,
                text=True,
                errors="replace",
                timeout=_LIMIT_S,
                start_new_session=True,  # out of reach of a Ctrl-C meant for a job
            )
    except subprocess.TimeoutExpired:
        return None
    return None if done.returncode else done.stdout


def servers(host: Host, folder: Path, *first: str) -> list[int] | None:
    """The pids of its servers, after the commands `first`."""
    answer = ask(host, folder, *first, "get_server_list")
    return None if answer is None else _pids(answer)


def clients(host: Host, folder: Path) -> dict[int, int] | None:
    """Each client's pid, with that of its server."""
    found = servers(host, folder)
    answers = {server: ask(host, folder, f"get_client_list {server}") for server in found or ()}
    if found is None or None in answers.values():
        return None
    return {pid: server for server, answer in answers.items() for pid in _pids(answer or "")}


def terminate_clients(host: Host, processes: Iterable[psutil.Process]) -> None:
    """End the GPU work of those that are MPS clients. Killing a busy one can harm the others."""
    by_folder: dict[str, list[int]] = {}
    for process in processes:
        with suppress(psutil.Error):
            if folder := process.environ().get(PIPES):
                by_folder.setdefault(folder, []).append(process.pid)
    for folder, pids in by_folder.items():
        server_of = clients(host, Path(folder)) or {}
        if commands := [f"terminate_client {server_of[p]} {p}" for p in pids if p in server_of]:
            ask(host, Path(folder), *commands)


def _pids(answer: str) -> list[int]:
    return [int(line) for line in answer.splitlines() if line.strip().isdecimal()]
