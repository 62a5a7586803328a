"""Text in a systemd unit, so that systemd reads it back as it was."""

import os
import re
from collections.abc import Mapping, Sequence

_BARE = re.compile(r"[\w@%$+=:,./-]+", re.ASCII)


def quoted(text: str) -> str:
    """One word. No `%` is a specifier, and no character ends it."""
    text = text.replace("%", "%%")
    if _BARE.fullmatch(text):
        return text
    return '"' + "".join(map(_escaped, text)) + '"'


def command_line(argv: Sequence[str]) -> str:
    """The value of ExecStart, where `$` too is special."""
    return " ".join(quoted(argument).replace("$", "$$") for argument in argv)


def environment_lines(env: Mapping[str, str]) -> list[str]:
    """A line for each variable."""
    return [f"Environment={quoted(f'{name}={value}')}" for name, value in env.items()]


def environment_file(env: Mapping[str, str]) -> str:
    """The text of an EnvironmentFile, where quotes hold a newline and `%` is plain."""
    escaped = {name: re.sub(r'([\\"$`])', r"\\\1", value) for name, value in env.items()}
    return "".join(f'{name}="{value}"\n' for name, value in escaped.items())


def _escaped(character: str) -> str:
    if character in '\\"':
        return f"\\{character}"
    if character.isprintable():
        return character
    return (
        "\\n" if character == "\n" else "".join(f"\\x{byte:02x}" for byte in os.fsencode(character))
    )
