"""The library that is preloaded into jobs: building it, and loading it."""

import os
import re
import shutil
import subprocess
from functools import partial
from hashlib import blake2b
from pathlib import Path

from platformdirs import site_cache_path, user_cache_path

from gpuyard.host.built_library import build_once
from gpuyard.host.caller import caller_uid
from gpuyard.model.errors import GpuyardError
from gpuyard.model.tell import Tell

_SOURCES = Path(__file__).with_name("library")
# No libc at link time, so no symbol versions. -O2 makes the tail call that dlsym needs.
_FLAGS = (
    *("-O2", "-shared", "-fPIC", "-fvisibility=hidden", "-fno-stack-protector"),
    *("-U_FORTIFY_SOURCE", "-nostdlib", "-Wl,-Bsymbolic,--no-as-needed", "-l:libdl.so.2"),
    "-l:libpthread.so.0",
    "-lgcc",  # which has the atomics on Arm
)


def preload_env(library: Path | None, inherit: bool = True) -> dict[str, str]:
    """What loads the library into a job, before any that the user preloads."""
    others = os.environ.get("LD_PRELOAD", "") if inherit else ""
    return {"LD_PRELOAD": f"{library} {others}".strip()} if library else {}


def cap_library(tell: Tell) -> Path | None:
    """The library, built at first use. Without it the caps still hold, so that is a warning."""
    try:
        return built_library()
    except GpuyardError as error:
        tell(
            f"warning: the job will see the whole device's total memory, since {error}\n"
            "The caps hold for each process, and JAX is told its share. Give vLLM its own with "
            "--gpu-memory-utilization."
        )
        return None


def built_library(source_folder: Path = _SOURCES, name: str = "libgpuyard.so") -> Path:
    """Built at first use."""
    sources = [file.read_text() for file in sorted(source_folder.glob("*.[ch]"))]
    recipe = repr((sources, _FLAGS, os.uname().machine)).encode()
    # Under sudo the job's user could not read root's cache.
    cache = (user_cache_path if caller_uid() == os.getuid() else site_cache_path)("gpuyard")
    folder = cache / "library" / blake2b(recipe, digest_size=8).hexdigest()
    if re.search(r"[\s:,]", str(folder)):
        raise GpuyardError(f"LD_PRELOAD cannot name {folder}. Set XDG_CACHE_HOME to another.")
    try:
        for level in (cache, folder.parent, folder):
            if not level.is_dir():
                level.mkdir(parents=True, exist_ok=True)
                level.chmod(0o755)
        return build_once(folder / name, partial(_compile, source_folder))
    except OSError as error:
        raise GpuyardError(f"{folder} cannot be written: {error.strerror}.") from None


def _compile(source_folder: Path, draft: Path) -> None:
    compiler = shutil.which("cc")
    if compiler is None:
        raise GpuyardError("there is no C compiler (cc) to build the library for the job.")
    argv = [compiler, *map(str, sorted(source_folder.glob("*.c"))), "-o", str(draft), *_FLAGS]
    done = subprocess.run(argv, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise GpuyardError(f"cc cannot build {source_folder}: {done.stderr.strip()[-300:]}")
