"""Who a process is, from /proc: user, command, age, container, Slurm job and systemd unit."""

import os
import pwd
import re
from functools import lru_cache

from gpuyard.host.host import Host
from gpuyard.model.command import without_secrets
from gpuyard.model.gpu import Process

_CONTAINER = re.compile(r"(?:docker|libpod|crio|containerd|kubepods)\S*?[-/:]([0-9a-f]{64})")
_SLURM_JOB = re.compile(r"slurm\S*/job_(\d+)")
_SLURM_SLUID = re.compile(r"slurmstepd\.scope/(s[0-9A-Z]{13})(?:/|$)", re.MULTILINE)
_MOST_ANCESTORS = 64
_UNIT = re.compile(r"(?m)/system\.slice/(?:\S+/)?([^/\s]+\.service)")
_MAX_COMMAND = 500
_MOST_SEARCHED = 4096  # of a command, for secrets


def read_process(host: Host, pid: int, memory_bytes: int | None = None) -> Process:
    """What /proc says of `pid`. Whatever is hidden from us stays None."""
    uid = re.search(r"(?m)^Uid:\s+(\d+)", host.read(f"/proc/{pid}/status") or "")
    command = shown_command(host.read(f"/proc/{pid}/cmdline") or "", _MAX_COMMAND)
    cgroup = host.read(f"/proc/{pid}/cgroup") or ""
    container, unit = _CONTAINER.search(cgroup), _UNIT.search(cgroup)
    return Process(
        pid=pid,
        memory_bytes=memory_bytes,
        user=user_name(int(uid[1])) if uid else None,
        command=command,
        started=_started(host, pid),
        container=container[1][:12] if container else None,
        slurm_job=_slurm_job(host, pid, cgroup),
        unit=unit[1] if unit else None,
    )


@lru_cache(maxsize=1024)
def user_name(uid: int) -> str:
    """The login name, or the number where the user database has none."""
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def _slurm_job(host: Host, pid: int, cgroup: str) -> str | None:
    """From Slurm 26.05 the cgroup has only the job's SLUID, which stands in if the id is hidden."""
    if job := _SLURM_JOB.search(cgroup):
        return job[1]
    if not (sluid := _SLURM_SLUID.search(cgroup)):
        return None
    ancestor = pid
    for _ in range(_MOST_ANCESTORS):
        status = host.read(f"/proc/{ancestor}/status") or ""
        title = re.match(r"slurmstepd: \[(\d+)\.", host.read(f"/proc/{ancestor}/cmdline") or "")
        if title and re.search(r"(?m)^Uid:\s+0\b", status):  # any user can set a title
            return title[1]
        if not (parent := re.search(r"(?m)^PPid:\s+([1-9]\d*)", status)):
            break
        ancestor = int(parent[1])
    named = re.search(r"(?:^|\0)SLURM_JOB_ID=(\d+)\0", host.read(f"/proc/{pid}/environ") or "")
    return named[1] if named else sluid[1]


def _started(host: Host, pid: int) -> float | None:
    # The command's name, in brackets, may itself hold spaces and brackets.
    fields = (host.read(f"/proc/{pid}/stat") or "").rpartition(")")[2].split()
    booted = _boot_time(host.path("/proc/stat").as_posix())
    if len(fields) < 20 or booted is None:
        return None
    return booted + int(fields[19]) / os.sysconf("SC_CLK_TCK")


@lru_cache(maxsize=8)
def _boot_time(proc_stat: str) -> int | None:
    try:
        with open(proc_stat) as lines:
            return next((int(line.split()[1]) for line in lines if line[:6] == "btime "), None)
    except OSError:
        return None


def shown_command(cmdline: str, length: int) -> str | None:
    """A command from /proc, for output that gets pasted and logged.

    It is cut last, since half of a URL no longer shows where its login is.
    """
    return one_line(_hidden(cmdline[:_MOST_SEARCHED])[:length])


@lru_cache(maxsize=512)  # a monitor asks about the same processes in every sample
def _hidden(cmdline: str) -> str:
    return " ".join(without_secrets(cmdline.split("\0")))


def one_line(cmdline: str) -> str | None:
    """A newline in a user's text must not start a line of someone else's message."""
    return " ".join(cmdline.replace("\0", " ").split()) or None
