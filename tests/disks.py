"""A disk that really fills."""

import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.sandbox import require_root


@contextmanager
def small_disk(folder):
    """1 MiB, in a mount namespace that ends with the block. It is reached through /proc."""
    require_root("a mount")
    (folder / "disk").mkdir()
    script = 'mount -t tmpfs -o size=1m none "$0" && echo ready && exec cat'
    argv = ["unshare", "--mount", "sh", "-c", script, folder / "disk"]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"ready\n"
        yield Path(f"/proc/{holder.pid}/root{folder}/disk")


def fill(disk):
    """The file that takes all the room."""
    with suppress(OSError):
        (disk / "filler").write_bytes(bytes(2 << 20))
    return disk / "filler"


def in_folder(disk, argv):
    """`argv`, with the disk as its current folder."""
    _, _, pid, _, *folder = disk.parts
    return ["nsenter", f"--target={pid}", "--mount", f"--wdns=/{'/'.join(folder)}", *argv]
