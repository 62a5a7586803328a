"""For tests of jobs that hold devices."""

from gpuyard.backend import open_node
from gpuyard.host.leases import read_leases
from gpuyard.model.gpu import usable_devices

HOLD = ("sh", "-c", "echo $$ $GPUYARD_DEVICE; exec cat")  # until its input is closed


def leases(yard):
    with open_node(yard.sim) as node:
        return read_leases(node.host)


def holders(yard):
    return list({holder: None for held in leases(yard).held.values() for holder in held})


def on_the_gpus(yard):
    """Every process, with the MPS servers that `status` leaves out."""
    with open_node(yard.sim) as node:
        return [process for device in usable_devices(node.gpus()) for process in device.processes]
