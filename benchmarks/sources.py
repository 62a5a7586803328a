"""Does CUPTI read what GPM reads, and what does it cost a job? Needs what `measuring.py` needs.

    python benchmarks/sources.py [agreement] [overhead] [--seconds S] [--turns N]

Both sources watch the same windows. No GPU setting is changed.
"""

import argparse
import statistics
from contextlib import contextmanager

import torch
from jobs import gpu_jobs

from gpuyard.backend import open_node
from gpuyard.metrics.monitor import Monitor
from gpuyard.metrics.sampler import FOR_VERDICT, Sampler
from gpuyard.profile.verdict import verdict_of

COMPARED = ("gr_active", "sm_active", "tensor_active", "dram_active")


@contextmanager
def node_with(source):
    with open_node(read_only=True) as node:
        node.source = source
        yield node


def agreement(args):
    with (
        node_with("gpm") as one,
        node_with("cupti") as other,
        Sampler(one) as gpm,
        Sampler(other) as cupti,
    ):
        first = cupti.settled_sample().observations[0].reading
        if first.sm_active is None:
            raise SystemExit(f"CUPTI gives nothing: {first.unknown['sm_active']}")
        print(f"{'GPM / CUPTI':30}", *(f"{name:13}" for name in COMPARED), "PCIe in, GB/s")
        worst, alike = dict.fromkeys(COMPARED, 0.0), 0
        for name, build, _ in gpu_jobs.VERDICTS:
            step = build()
            gpu_jobs.run_for(step, 0)  # compiles and tunes
            for seconds in (0.4, args.seconds):
                gpu_jobs.run_for(step, seconds)
                a, b = (sampler.sample().observations[0].reading for sampler in (gpm, cupti))
            pairs = {key: (getattr(a, key), getattr(b, key)) for key in COMPARED}
            worst = {key: max(worst[key], abs(x - y)) for key, (x, y) in pairs.items()}
            alike += verdict_of(a) == verdict_of(b)
            pcie = "/".join(f"{(r.pcie_rx_bytes_s or 0) / 1e9:.1f}" for r in (a, b))
            cells = (f"{x:.3f}/{y:.3f}  " for x, y in pairs.values())
            print(f"{name:30}", *cells, f"{pcie:10}", verdict_of(a), verdict_of(b))
            torch.cuda.empty_cache()
    print("largest differences:", {key: round(value, 4) for key, value in worst.items()})
    print(f"the same verdict for {alike} of {len(gpu_jobs.VERDICTS)}")


def overhead(args):
    """Turns with the counters running and with them given up, so that drift hits both alike."""
    step, ratios = gpu_jobs.TUNING["mlp_batch_4096"](), []
    gpu_jobs.run_for(step, 1)
    with node_with("cupti") as node:
        for _ in range(args.turns):
            before = gpu_jobs.run_for(step, 0.3)
            with Monitor(node, 0.2, FOR_VERDICT) as monitor:
                gpu_jobs.run_until(step, monitor.first_sample.is_set)
                watched = gpu_jobs.run_for(step, 0.6)
                assert monitor.state().sample.observations[0].reading.sm_active
            gpu_jobs.run_for(step, 0.3)  # the GPU has cooled while the reader ended
            ratios.append((before + gpu_jobs.run_for(step, 0.3)) / 2 / watched - 1)
    error = statistics.stdev(ratios) / len(ratios) ** 0.5
    print(
        f"MLP at batch 4096: slowed by {statistics.mean(ratios):+.2%} (standard error {error:.2%})"
    )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (agreement, overhead)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--seconds", type=float, default=2, help="for each load")
    parser.add_argument("--turns", type=int, default=8)
    arguments = parser.parse_args()
    print(torch.cuda.get_device_name(0))
    for part in arguments.parts:
        parts[part](arguments)
