"""A running `gpuyard serve`, and what it exports."""

import subprocess
from contextlib import contextmanager

import httpx
from prometheus_client.parser import text_string_to_metric_families


@contextmanager
def serving(gpuyard, *args):
    """The server's base URL, and what it said at start."""
    argv = gpuyard.argv("serve", "--listen", "127.0.0.1:0", "--interval", "0.3", *args)
    with subprocess.Popen(argv, stderr=subprocess.PIPE, text=True) as server:
        try:
            said = ""
            while "Serving" not in said:
                said += (line := server.stderr.readline())
                assert line, said
            yield said.split()[-1].removesuffix("/metrics"), said
        finally:
            server.terminate()
        try:
            assert server.wait(20) == 0
        finally:
            server.kill()


def scrape(url, name):
    families = text_string_to_metric_families(httpx.get(f"{url}/metrics").text)
    names = (name, f"{name}_total")  # the parser renames counters
    return [sample for family in families for sample in family.samples if sample.name in names]
