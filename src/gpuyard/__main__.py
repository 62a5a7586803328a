"""`python -m gpuyard`."""

from gpuyard.cli.start import start

start()
