"""`serve` ends on SIGTERM."""

import os
import signal
import time

import psutil


def test_a_signal_that_another_thread_takes_ends_it_too(on, start):
    server = start(on("h200").argv("serve", "--listen", "127.0.0.1:0"))
    assert any("Serving" in line for line in server.stderr)
    time.sleep(0.5)
    thread = min(one.id for one in psutil.Process(server.pid).threads() if one.id != server.pid)
    os.kill(thread, signal.SIGTERM)  # Linux offers it to that thread first
    assert server.wait(20) == 0
