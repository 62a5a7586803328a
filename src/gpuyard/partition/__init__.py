"""MIG configs, planning, execution and packing."""
