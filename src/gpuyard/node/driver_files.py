"""What the NVIDIA driver and container toolkit leave on disk, readable where NVML is not."""

import re

from gpuyard.node.host import Host

_CDI_FOLDERS = ("/etc/cdi", "/var/run/cdi")
_LIBRARIES = ("usr/lib*/libnvidia-ml.so.*.*", "usr/lib/*-linux-gnu/libnvidia-ml.so.*.*")


def module_version(host: Host) -> str | None:
    """The version of the kernel module that is loaded."""
    found = re.search(r"NVRM.*? (\d+(?:\.\d+)+) ", host.read("/proc/driver/nvidia/version") or "")
    return found[1] if found else None


def library_versions(host: Host) -> list[str]:
    """The versions of NVML that are installed."""
    paths = (path for pattern in _LIBRARIES for path in host.root.glob(pattern))
    return sorted({path.name.partition(".so.")[2] for path in paths})


def cdi_specs(host: Host) -> list[str]:
    """The CDI files that list NVIDIA devices, as they were when the files were generated."""
    paths = (f"{d}/{file.name}" for d in _CDI_FOLDERS for file in sorted(host.path(d).glob("*")))
    return [path for path in paths if "nvidia.com/gpu" in (host.read(path) or "")]
