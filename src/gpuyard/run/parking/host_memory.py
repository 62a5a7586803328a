"""Whether the host has room for a job's GPU memory."""

from collections.abc import Iterable

from gpuyard.host.host import Host
from gpuyard.host.memory import spare_memory
from gpuyard.model.lease import Holder
from gpuyard.model.units import format_size


def lack_of_host_memory(
    host: Host, needed: int, others: Iterable[Holder], pids: Iterable[int]
) -> str | None:
    """Why the job of `pids` cannot have `needed` bytes more, beside what others are to take."""
    if (spare := spare_memory(host, pids)) is None:
        return "the host's free memory is unknown"
    left = spare.bytes - sum(holder.pinning_bytes for holder in others)
    if needed <= left:
        return None
    return (
        f"the host has too little memory: it needs {format_size(needed)}, and "
        f"{spare.where} can spare {format_size(max(0, left))}"
    )
