"""What joins observing, partitioning, placing and launching."""
