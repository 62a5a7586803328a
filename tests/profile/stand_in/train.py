"""train.py KIND: a loop on the stand-in. It prints each timed line's share of the run, as JSON."""

import ctypes
import json
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import contextmanager

gpu = ctypes.CDLL("libcuda.so.1")
spent = Counter()
REFUSED = {"STAND_IN_REFUSES": "1"}


@contextmanager
def timed(name):
    began = time.perf_counter()
    yield
    spent[name] += time.perf_counter() - began


def stalled():
    gpu.stand_in_launch(30_000, 264)
    time.sleep(0.015)  # overlapped
    gpu.stand_in_synchronize()  # sync
    with timed("metric"):
        sum(range(1_500_000))  # metric
    with timed("wait"):
        time.sleep(0.01)  # wait


def copying():
    gpu.stand_in_launch(10_000, 264)
    gpu.stand_in_synchronize()
    gpu.stand_in_copy(20_000)  # copy


def overlapping():
    """Four threads whose copies overlap, so that one of them is always in a call."""

    def step():
        gpu.stand_in_launch(1000, 264)
        gpu.stand_in_copy(1000)

    threads = [threading.Thread(target=loop, args=(step,)) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def stuck():
    """A thread stays in one call. Gives the share of that time in which another was held back."""
    loop(stalled, 1)
    (thread := threading.Thread(target=gpu.stand_in_copy, args=(28_000_000,))).start()
    while thread.is_alive():
        with timed("held"):
            gpu.stand_in_launch(0, 1)
        time.sleep(0.002)
    held = spent["held"] / 28
    loop(stalled, 3)
    return held


def one_long_call():
    """Its first work blocks for most of the run."""
    began = time.perf_counter()
    gpu.stand_in_launch(6_000_000, 264)
    gpu.stand_in_copy(100)
    with timed("after"):
        time.sleep(2)  # after
    loop(narrow, 1)
    return spent["after"] / (time.perf_counter() - began)


def left_in_a_call():
    loop(stalled, 1)
    threading.Thread(target=gpu.stand_in_copy, args=(60_000_000,), daemon=True).start()
    time.sleep(0.5)


def narrow():
    gpu.stand_in_launch(30_000, 12)
    gpu.stand_in_launch(10_000, 132)
    gpu.stand_in_synchronize()


def queued():
    """All of a step is launched at once, long before most of it runs."""
    for _ in range(10):
        gpu.stand_in_launch(70_000, 264)
    gpu.stand_in_synchronize()


def launching():
    """Tiny kernels, with a rare stall. Gives how many a second were traced, and its timer."""

    def step():
        for _ in range(300):
            gpu.stand_in_launch(5, 1), sum(range(800))  # launch
        spent["steps"] += 1
        if spent["steps"] % 150 == 0:
            with timed("rare"):
                time.sleep(0.2)  # rare

    seconds = 32  # a window meets the stall one time in three, and there is one every 2 s
    return loop(step, seconds) | {"traced": gpu.stand_in_traced() / seconds}


def paused():
    """Gives how often the tracing was turned off, in a job that launches often."""

    def step():
        for _ in range(100):
            gpu.stand_in_launch(100, 264)
        gpu.stand_in_synchronize()
        time.sleep(0.01)  # rest

    loop(step, 4)
    return gpu.stand_in_pauses()


def loop(step, seconds=3):
    began = time.perf_counter()
    while time.perf_counter() - began < seconds:
        step()
    return {name: some / (time.perf_counter() - began) for name, some in spent.items()}


def hold_cupti():
    """Gives CUPTI's result. Its callback is never called."""
    cupti = ctypes.CDLL("libcupti.so.13")
    return cupti.cuptiSubscribe(ctypes.byref(ctypes.c_void_p()), gpu.stand_in_traced, None)


def own_profiler():
    """It finds CUPTI as JAX does. Gives the kernels that it is told of, of 5."""
    loop(stalled, 1.5)
    cupti, buffer, records = ctypes.CDLL("libcupti.so.13"), ctypes.create_string_buffer(1 << 16), []
    size = ctypes.POINTER(ctypes.c_size_t)

    @ctypes.CFUNCTYPE(None, size, size, size)
    def give(address, length, most):
        address[0], length[0] = ctypes.addressof(buffer), len(buffer)

    @ctypes.CFUNCTYPE(None, *[ctypes.c_size_t] * 5)
    def take(context, stream, address, length, used):
        record = ctypes.c_void_p()
        while not cupti.cuptiActivityGetNextRecord(buffer, used, ctypes.byref(record)):
            records.append(record.value)

    assert hold_cupti() == 0
    cupti.cuptiActivityRegisterCallbacks(give, take)
    cupti.cuptiActivityEnable(10)
    for _ in range(5):
        gpu.stand_in_launch(1000, 1)
        time.sleep(0.5)
    cupti.cuptiActivityFlushAll(1)
    return len(records)


def in_a_thread():
    (thread := threading.Thread(target=loop, args=(stalled,))).start()
    thread.join()


def in_a_thread_for_a_while():
    sum(range(30_000_000))
    (thread := threading.Thread(target=loop, args=(stalled, 2))).start()
    thread.join()
    sum(range(30_000_000))


def between_other_work():
    time.sleep(2)
    loop(stalled, 2)
    time.sleep(3.5)


def polled():
    (thread := threading.Thread(target=loop, args=(stalled,))).start()
    while thread.is_alive():
        time.sleep(0.5)


def closing_all():
    """Gives what has reached a socket of its own."""
    loop(stalled, 0.5)
    os.closerange(3, 1024)
    pairs = [socket.socketpair(type=socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) for _ in range(4)]
    loop(stalled, 5.5)
    return len(select.select([end for pair in pairs for end in pair], [], [], 0)[0])


def beside_an_untraced_one():
    busy = subprocess.Popen([sys.executable, __file__, "narrow"], env=os.environ | REFUSED)
    time.sleep(1)
    loop(stalled, 1)
    return busy.wait()


def after_an_exec():
    time.sleep(0.3)
    os.execv(sys.executable, [sys.executable, __file__, "stalled"])


def until_stopped():
    """It speaks after 3 s, and as PyTorch does, takes a moment to unload."""
    try:
        loop(stalled)
        print(flush=True)
        loop(stalled, 60)
    finally:
        time.sleep(0.3)


def killed():
    loop(stalled, 4)
    os.kill(os.getpid(), signal.SIGKILL)


def beside_a_killed_one():
    """It hardly works itself, so the GPU is busy only by the other's kernels."""
    busy = subprocess.Popen([sys.executable, __file__, "narrow_until_killed"])
    while busy.poll() is None:
        gpu.stand_in_launch(100, 264)
        time.sleep(0.05)


def narrow_until_killed():
    loop(narrow, 9)
    os.kill(os.getpid(), signal.SIGKILL)


def changing():
    def starved():
        narrow()
        time.sleep(0.15)

    loop(narrow)
    loop(starved)


def with_a_fork():
    if not os.fork():
        sys.exit(0)
    os.wait()
    return loop(stalled)


if __name__ == "__main__":
    gpu.cuInit(0)
    kind = globals()[sys.argv[1]]
    is_step = kind in (stalled, copying, narrow, queued)
    print(json.dumps(loop(kind) if is_step else kind()))
