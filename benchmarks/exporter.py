"""`serve` beside nvitop-exporter on a real GPU, both sampling and scraped at 1 Hz, in one run.

First on the idle GPU, then under an inference job (which needs PyTorch and torchvision).

python benchmarks/exporter.py [SECONDS]
"""

import gzip
import sys
import time
from http.client import HTTPConnection

import psutil
import pynvml
from jobs import JOBS

from gpuyard.metrics.energy import EnergyMeter

MEASURE_S = int(sys.argv[1]) if len(sys.argv) > 1 else 30
NVITOP = ["nvitop_exporter", "-H", "local", "-B", "127.0.0.1", "--interval", "1", "-p"]
SERVERS = {
    "gpuyard": (19400, ["gpuyard", "--read-only", "serve", "--listen"]),
    "nvitop-exporter": (19401, NVITOP),
}
CONNECTIONS = {port: HTTPConnection("127.0.0.1", port, timeout=5) for port, _ in SERVERS.values()}


def cpu_s(process):
    """From the clock of the whole process: /proc counts in steps of 10 ms."""
    return time.clock_gettime((~process.pid << 3) | 2)


def scrape(port):
    """As Prometheus does: with gzip, on a connection that it keeps if the server lets it."""
    connection = CONNECTIONS[port]
    connection.request("GET", "/metrics", headers={"Accept-Encoding": "gzip"})
    return gzip.decompress(connection.getresponse().read())


def measure(title, servers):
    before = [cpu_s(server) for server in servers]
    meter, energies = EnergyMeter(), []
    for _ in range(MEASURE_S):
        energies.append((meter(GPU), pynvml.nvmlDeviceGetTotalEnergyConsumption(GPU)))
        for port, _ in SERVERS.values():
            scrape(port)
        time.sleep(1)
    used = [cpu_s(server) - start for server, start in zip(servers, before, strict=True)]
    print(f"{title}: CPU ratio {used[0] / used[1]:.2f}")
    for name, server, seconds in zip(SERVERS, servers, used, strict=True):
        resident_mib = server.memory_info().rss / 2**20
        print(f"  {name}: {1000 * seconds / MEASURE_S:.1f} ms a second, {resident_mib:.0f} MiB")
    worst_j = max(abs(metered - exact) for metered, exact in energies) / 1000
    total_j = (energies[-1][1] - energies[0][1]) / 1000
    print(
        f"  metered energy: at worst {worst_j:.1f} J off the driver's counter, of {total_j:.0f} J"
    )


pynvml.nvmlInit()
GPU = pynvml.nvmlDeviceGetHandleByIndex(0)
started = [
    psutil.Popen([sys.executable, "-m", *argv, str(port)]) for port, argv in SERVERS.values()
]
try:
    time.sleep(4)
    measure("idle", started)
    job = [JOBS / "gpu_jobs.py", "resnet50_batch_16", "600"]
    started.append(psutil.Popen([sys.executable, *job]))
    while b'verdict="idle"' in scrape(19400) and started[-1].poll() is None:
        time.sleep(1)
    time.sleep(3)
    measure("under load", started[:2])
finally:
    for process in started:
        if process.poll() is None:
            process.terminate()
        process.wait()
