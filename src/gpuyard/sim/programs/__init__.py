"""Simulated system programs. Each runs as a real process, given the node's folder first."""
