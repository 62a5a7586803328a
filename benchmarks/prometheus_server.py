"""A real Prometheus on loopback."""

import re
import subprocess
import time
from contextlib import contextmanager

START_S = 120


@contextmanager
def prometheus(folder, config="{}", *flags):
    """Its URL, while it runs on `folder`/data. It chooses its port, and its log says which."""
    (folder / "prometheus.yml").write_text(config)
    argv = ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data", *flags]
    log = folder / "prometheus.log"
    with log.open("w") as file:
        server = subprocess.Popen(
            [*argv, "--web.listen-address=127.0.0.1:0"], cwd=folder, stderr=file
        )
    try:
        deadline = time.monotonic() + START_S
        while not (address := _ready_at(log.read_text())):
            if server.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"Prometheus did not start:\n{log.read_text()}")
            time.sleep(0.05)
        yield f"http://{address}"
    finally:
        server.kill()
        server.wait()


def _ready_at(log):
    listening = re.search(r"Listening on.* address=(127\.0\.0\.1:\d+)\s", log)
    return listening[1] if listening and "Server is ready" in log else None
