"""`serve` beside nvitop-exporter on a real GPU, both at 1 Hz and scraped at 1 Hz, in one run."""

import sys
import time
from urllib.request import urlopen

import psutil

SETTLE_S, MEASURE_S = 6, 40
SERVERS = {
    "gpuyard": (19400, ["-m", "gpuyard", "--read-only", "serve", "--listen", "19400"]),
    "nvitop-exporter": (
        19401,
        [
            "-m",
            "nvitop_exporter",
            "-H",
            "local",
            "-B",
            "127.0.0.1",
            "-p",
            "19401",
            "--interval",
            "1",
        ],
    ),
}


def cpu_s(process):
    return sum(process.cpu_times()[:2])


def main():
    started = {name: psutil.Popen([sys.executable, *argv]) for name, (_, argv) in SERVERS.items()}
    try:
        time.sleep(SETTLE_S)
        if started["gpuyard"].poll() is not None:
            print("not run, since there is no GPU")
            return
        before = {name: cpu_s(process) for name, process in started.items()}
        for _ in range(MEASURE_S):
            for port, _ in SERVERS.values():
                urlopen(f"http://127.0.0.1:{port}/metrics", timeout=5).read()
            time.sleep(1)
        used = {name: cpu_s(process) - before[name] for name, process in started.items()}
        for name, process in started.items():
            resident_mib = process.memory_info().rss / 2**20
            print(f"{name}: {used[name]:.2f} s of CPU in {MEASURE_S} s, {resident_mib:.0f} MiB")
        print(f"CPU ratio {used['gpuyard'] / used['nvitop-exporter']:.2f}")
    finally:
        for process in started.values():
            if process.poll() is None:
                process.terminate()
            process.wait()


if __name__ == "__main__":
    main()
