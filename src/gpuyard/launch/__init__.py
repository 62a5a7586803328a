"""Container runtimes and MPI runners."""
