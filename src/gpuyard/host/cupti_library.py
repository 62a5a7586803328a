"""Finding the user's libcupti. gpuyard ships none."""

import os
import sys
from pathlib import Path

from gpuyard.host.extras import install_command
from gpuyard.host.trust import require_trusted
from gpuyard.model.errors import BadInput, GpuyardError

VARIABLE = "GPUYARD_CUPTI"
_IN_WHEELS: tuple[str, ...] = ("nvidia/cu*/lib",)
_IN_TOOLKITS = ("extras/CUPTI/lib64", "lib64", "lib", "targets/*/lib")
_ON_THE_SYSTEM = ("usr/lib/*-linux-gnu", "usr/lib64")
_OLDEST_MAJOR = 12


def find_cupti(cuda_major: int | None) -> Path:
    """The newest that a driver of this CUDA version can run, or the one that `VARIABLE` names."""
    if named := os.environ.get(VARIABLE):
        if not os.path.isfile(named):
            raise GpuyardError(f"{VARIABLE} names no file; give the path of libcupti.so")
        return _trusted(Path(named).absolute())
    toolkits = [os.environ.get(name) for name in ("CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX")]
    toolkits += sorted(map(str, Path("/usr/local").glob("cuda*")), reverse=True)
    places = [(folder, _IN_WHEELS) for folder in sys.path if folder not in ("", os.getcwd())]
    places += [(folder, _IN_TOOLKITS) for folder in toolkits if folder]
    refusal = None
    for major in range(cuda_major or 13, _OLDEST_MAJOR - 1, -1):
        for folder, patterns in [*places, ("/", _ON_THE_SYSTEM)]:
            for pattern in patterns:
                for path in Path(folder).glob(f"{pattern}/libcupti.so.{major}"):
                    try:
                        # Python's own packages are trusted as gpuyard's code is.
                        return path if patterns is _IN_WHEELS else _trusted(path)
                    except GpuyardError as error:
                        refusal = error
    raise refusal or not_installed(cuda_major)


def not_installed(cuda_major: int | None) -> GpuyardError:
    """The error that says what to install."""
    if cuda_major and cuda_major < _OLDEST_MAJOR:
        return GpuyardError("CUPTI needs a driver for CUDA 12.6 or later")
    extra = "cupti12" if cuda_major == 12 else "cupti"
    return GpuyardError(f"CUPTI is not installed ({install_command(extra)})")


def _trusted(path: Path) -> Path:
    try:
        require_trusted(path, "loaded")
    except BadInput as error:
        raise GpuyardError(str(error).partition(".\n")[0]) from None
    return path
