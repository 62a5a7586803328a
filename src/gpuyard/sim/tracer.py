"""`sim job`'s part in `profile --lines`, as the tracer plays it: made-up kernels of its load."""

import os
import select
import socket
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np

from gpuyard.model.gpu import Device
from gpuyard.profile.lines import protocol
from gpuyard.profile.lines.protocol import Kind
from gpuyard.sim.loads import LOADS

_STEP_NS = 10_000_000  # each has one kernel, and then a pause


def serve_windows(devices: Sequence[Device], kind_now: Callable[[], str]) -> None:
    """From a thread, until the process ends."""
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    if not connection.connect_ex(f"\0{os.environ[protocol.ADDRESS]}"):
        threading.Thread(target=_serve, args=(connection, devices, kind_now), daemon=True).start()


def _serve(
    connection: socket.socket, devices: Sequence[Device], kind_now: Callable[[], str]
) -> None:
    def tell(kind: Kind, body: bytes) -> None:
        connection.send(protocol.KIND.pack(kind) + body, socket.MSG_NOSIGNAL)

    with suppress(OSError):
        connection.recv(protocol.MOST_MESSAGE_BYTES)  # the path of a libcupti
        while order := connection.recv(protocol.ORDER.size):
            if not (window_ms := protocol.ORDER.unpack(order)[0]):
                continue
            opened = time.time_ns()
            select.select([connection], [], [], min(window_ms / 1000, 0.25))
            closed, kind = time.time_ns(), kind_now()
            tell(Kind.NAME, protocol.NAME.pack(1) + f"{kind} (simulated)".encode())
            for number, device in enumerate(devices):
                identity = uuid.UUID((device.uuid or "")[-36:]).bytes
                tell(Kind.DEVICE, protocol.DEVICE.pack(number, identity))
                tell(Kind.OPERATIONS, _operations(kind, number, device, opened, closed))
            tell(Kind.WINDOW, protocol.WINDOW.pack(opened, opened, closed, closed, 0))


def _operations(kind: str, number: int, device: Device, opened: int, closed: int) -> bytes:
    load = LOADS[kind]
    busy = (load.graphics or load.gpu_util) / 100
    starts = np.arange(opened - opened % _STEP_NS, closed if busy else 0, _STEP_NS)
    every = np.zeros(len(starts), protocol.OPERATION)
    every["start"], every["end"], every["device"] = starts, starts + round(busy * _STEP_NS), number
    if load.graphics:  # or else they are copies
        every["name"] = 1
        every["blocks"] = max(1, round(load.sm / load.graphics * (device.sm_count or 1)))
    return every.tobytes()
