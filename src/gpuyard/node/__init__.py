"""The only code that reads or changes a machine."""
