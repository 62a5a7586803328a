"""A notebook on the stand-in driver: it evaluates each line of its input, and prints the value."""

import ctypes
import os
import signal
import sys
import time
from ctypes import byref, c_size_t, c_uint, c_void_p

cuda = ctypes.CDLL("libcuda.so.1")
for name in ("device_bytes", "host_bytes", "kernels_on_host", "most_us_in_flight"):
    getattr(cuda, f"stand_in_{name}").restype = ctypes.c_long
MIB = 1 << 20
blocks = []


def begin():
    context = c_void_p()
    cuda.cuInit(0)
    cuda.cuDevicePrimaryCtxRetain(byref(context), 0)
    cuda.cuCtxSetCurrent(context)
    return os.getpid()


def allocate(mib, call="cuMemAlloc_v2"):
    blocks.append(c_void_p())
    return getattr(cuda, call)(byref(blocks[-1]), c_size_t(int(mib * MIB)), None)


def create(mib):
    blocks.append(c_void_p())
    properties = (c_uint * 8)(1, 0, 1)
    return cuda.cuMemCreate(byref(blocks[-1]), c_size_t(mib * MIB), properties, None)


def launch(delay_s=0):
    return cuda.cuLaunchKernel(blocks[0], 1, int(1e6 * delay_s), *[None] * 8)


def step():
    """Counts up on the GPU."""
    launch()
    count = c_uint()
    cuda.cuMemcpyDtoH_v2(byref(count), blocks[0], c_size_t(4))
    return count.value


def timed(action):
    began = time.monotonic()
    action()
    return time.monotonic() - began


def where():
    """MiB on the device and on the host, without a call that would wake it."""
    return cuda.stand_in_device_bytes() // MIB, cuda.stand_in_host_bytes() // MIB


def free_mib():
    free = c_size_t()
    cuda.cuMemGetInfo_v2(byref(free), byref(c_size_t()))
    return free.value // MIB


def save_and_end(*_):
    print("saved", step(), flush=True)
    sys.exit(0)


signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGTERM, save_and_end)
for line in sys.stdin:
    try:
        print(repr(eval(line)), flush=True)
    except KeyboardInterrupt:
        print("'interrupted'", flush=True)
