"""Parking an idle job's memory on the host, and waking it."""
