"""NVML entry points, named and ordered as in nvml.h, with the `Driver` first."""
