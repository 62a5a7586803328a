"""A workload's `container-args`, for the formats that have keys in place of flags."""

import argparse
from collections.abc import Collection, Sequence
from typing import Any, NoReturn

from gpuyard.model.errors import BadInput

_ONE = (
    "shm-size",
    "ipc",
    "pid",
    "network",
    "user",
    "workdir",
    "entrypoint",
    "memory",
    "cpus",
    "hostname",
    "runtime",
)
_MANY = (
    "cap-add",
    "cap-drop",
    "ulimit",
    "security-opt",
    "add-host",
    "group-add",
    "device",
    "tmpfs",
    "dns",
)
_SWITCHES = ("init", "privileged", "read-only")
_ALSO = {"user": ["-u"], "workdir": ["-w"], "memory": ["-m"], "network": ["--net"]}
FLAGS = (*_ONE, *_MANY, *_SWITCHES)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BadInput(f"{self.prog}: container-args: {message}. Correct it.")


def read_flags(
    name: str, words: Sequence[str], kind: str, known: Collection[str]
) -> dict[str, Any]:
    """The value of each flag given, by its long name. One that is not `known` is refused."""
    parser = _Parser(name, add_help=False, allow_abbrev=False)
    for flag in known:
        action = "append" if flag in _MANY else "store_true" if flag in _SWITCHES else "store"
        parser.add_argument(f"--{flag}", *_ALSO.get(flag, ()), dest=flag, action=action)
    found, unknown = parser.parse_known_args(words)
    if unknown:
        raise BadInput(
            f"{name}: {kind} has no key for {unknown[0].partition('=')[0]} of its container-args. "
            f"Remove it, or use --emit systemd. It takes --{', --'.join(known)}."
        )
    return {flag: value for flag, value in vars(found).items() if value}
