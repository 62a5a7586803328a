"""Errors that a user can act on. Each says what happened, why, and what to do next."""


class GpuyardError(Exception):
    """The command failed, or its check does not hold."""

    exit_code = 1


class BadInput(GpuyardError):
    """A file or argument is wrong. Nothing was touched."""

    exit_code = 2


class NeedsReset(GpuyardError):
    """The change was accepted, but takes effect only after a reset or reboot."""

    exit_code = 3


class ReadOnly(GpuyardError):
    """The read-only gate refused a change before it started."""


class NoDriver(GpuyardError):
    """NVML cannot be loaded or started."""
