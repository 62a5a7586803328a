"""Jobs that hold a device, and what their leases say."""

from gpuyard.backend import open_node
from tests.jobs import HOLD, holders
from tests.servers import until

RESTING = ("gpuyard", "sim", "job", "narrow", "--idle-for", "1h", "--mem")


def holder_of(yard, pid):
    return next(holder for holder in holders(yard) if pid in (holder.pid, holder.starter))


def await_state(yard, pid, state):
    return until(lambda: (found := holder_of(yard, pid)).state == state and found)


def resting(yard, start, size, *flags):
    """A `sim job` that holds its memory, once its keeper knows that it is idle."""
    process = start(yard.argv("run", *flags, "--", *RESTING, size))
    assert any("job runs on" in line for line in process.stderr)
    until(lambda: (found := holder_of(yard, process.pid)).idle_since or found.state == "parked")
    return process


def holding(yard, start, *flags):
    process = start(yard.argv("run", *flags, "--", *HOLD))
    assert process.stdout.readline(), process.stderr.read()
    return process


def set_host_memory(yard, available_mib):
    with open_node(yard.sim) as node:
        lines = f"MemTotal: {100 << 10} kB\nMemAvailable: {available_mib << 10} kB\n"
        node.host.path("/proc/meminfo").write_text(lines)
