"""The workloads and programs that benchmarks start. They run as scripts, without gpuyard."""

from pathlib import Path

JOBS = Path(__file__).absolute().parent
