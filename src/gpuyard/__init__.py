"""Measure what a job uses, fit it to a MIG slice, partition safely, and run it."""

__version__ = "0.1.0"
