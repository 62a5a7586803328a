import json
import socket
import sys
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest

from tests.jobs import holders

SERVER = [sys.executable, str(Path(__file__).with_name("server.py")), "{port}"]


class Site:
    """A workloads file on a simulated node, with ten free ports from `port`."""

    def __init__(self, yard, file, port):
        self.yard, self.file, self.port = yard, file, port

    def write(self, name=None, **workloads):
        entries = [{"name": key, **keys} for key, keys in workloads.items()]
        named = {"name": name} if name else {}
        self.file.write_text(json.dumps({"version": "v1", **named, "workloads": entries}))
        return self

    def server(self, offset=0, replicas=1, memory="4G", env=None, **keys):
        start = {"command": SERVER, "port": self.port + offset, "env": env or {}}
        return {"memory": memory, "replicas": replicas, **start, **keys}

    def run(self, command, *flags, code=0):
        done = self.yard.spawn(command, self.file, *flags)
        assert done.returncode == code, done.stdout + done.stderr
        return done

    def up(self, *flags, code=0):
        return self.run("up", "--soft", "--detach", *flags, code=code)

    def replicas(self):
        return {f"{one.workload}/{one.replica}": one for one in holders(self.yard) if one.workload}

    def jobs(self):
        return {name: holder.job for name, holder in self.replicas().items()}

    def get(self, offset=0):
        return httpx.get(f"http://127.0.0.1:{self.port + offset}/", timeout=60).text


def free_run_of_ports(worker):
    """Below the kernel's own range, and apart for each of pytest's workers."""
    for first in range(21000 + 500 * worker, 32000, 10):
        try:
            with ExitStack() as stack:
                for port in range(first, first + 10):
                    stack.enter_context(socket.create_server(("127.0.0.1", port)))
            return first
        except OSError:
            continue
    raise AssertionError("no ports are free")


@pytest.fixture
def site(on, tmp_path, worker_id):
    """`site("h200")` gives a Site. Its replicas end with the test."""
    made, port = [], free_run_of_ports(int(worker_id.removeprefix("gw").replace("master", "0")))

    def make(node="h200", folder="."):
        (tmp_path / folder).mkdir(exist_ok=True)
        made.append(Site(on(node), tmp_path / folder / "workloads.yaml", port))
        return made[-1]

    yield make
    for one in made:
        if pids := [holder.pid for holder in holders(one.yard)]:
            one.yard.spawn("queue", "cancel", *pids)
