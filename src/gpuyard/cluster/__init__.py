"""Prometheus, Kubernetes and Slurm."""
