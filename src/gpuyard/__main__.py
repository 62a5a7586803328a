"""`python -m gpuyard`."""

from gpuyard.cli.main import main

main(prog_name="gpuyard")
