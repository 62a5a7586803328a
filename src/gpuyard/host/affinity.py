"""Binding this process, and what it starts, to CPUs and to the memory beside them."""

import ctypes
import os
from collections.abc import Collection, Sequence

from gpuyard.model.cpus import format_cpus
from gpuyard.model.topology import GpuSite

_SET_MEMPOLICY = {"x86_64": 238, "aarch64": 237, "ppc64le": 261}  # libc has no function for it
_MPOL_PREFERRED = 1  # a strict policy would kill a job that outgrows its node


def bind(cpus: Collection[int], numa: int | None) -> None:
    """Run on `cpus`, if there are any, and take memory from `numa` while it has some."""
    if cpus:
        os.sched_setaffinity(0, cpus)
    call = _SET_MEMPOLICY.get(os.uname().machine)
    if numa is not None and call:
        nodes = (ctypes.c_ulong * (numa // 64 + 1))()
        nodes[-1] = 1 << numa % 64
        # Where a cpuset or a container forbids this, memory still follows the CPUs.
        arguments = (ctypes.c_long(_MPOL_PREFERRED), nodes, ctypes.c_ulong(64 * len(nodes) + 1))
        ctypes.CDLL(None).syscall(ctypes.c_long(call), *arguments)


def planned_cpus(gpus: Sequence[GpuSite]) -> set[int] | None:
    """The CPUs that a dry run plans with: ours, or None for all of a node that is not this one."""
    highest = max((cpu for gpu in gpus for cpu in gpu.cpus), default=0)
    return os.sched_getaffinity(0) if highest < (os.cpu_count() or 0) else None


def near_cpus(
    gpus: Sequence[GpuSite], allowed: Collection[int] | None
) -> tuple[tuple[int, ...], str | None]:
    """The allowed CPUs beside these GPUs, or none and a warning."""
    near = {cpu for gpu in gpus for cpu in gpu.cpus}
    usable = near if allowed is None else near.intersection(allowed)
    if usable:
        return tuple(sorted(usable)), None
    label = "GPU " + ",".join(str(gpu.index) for gpu in gpus)
    if not near:
        return (), f"the CPUs near {label} are unknown, so none are bound"
    return (), (
        f"the CPUs near {label} ({format_cpus(near)}) are outside this job's set "
        f"({format_cpus(allowed or ())}), so it runs on far ones. Ask for CPUs on that socket"
    )
