"""For tests that start servers: ports to give them, and waiting for what they do."""

import socket
import time
from contextlib import ExitStack

import httpx


def free_ports(count):
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [one.getsockname()[1] for one in held]


def status_of(url):
    try:
        return httpx.get(url, timeout=5).status_code
    except httpx.TransportError:
        return None


def until(condition, seconds=90):
    """Wait for a condition, and give its value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return value
