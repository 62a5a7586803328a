"""The file of commands."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from gpuyard.formats.pasted import without_prompts
from gpuyard.model.errors import BadInput
from gpuyard.model.units import MIB, format_size
from gpuyard.model.visible import VISIBLE

MOST_FILE_BYTES = 16 * MIB
MOST_RUNS = 100_000
MOST_COMMAND_BYTES = 1 << 16

_NAMES_A_GPU = re.compile(rf"\b{VISIBLE}=[\"']?(?:[0-9]|GPU-|MIG-)")
_ONLY_SETS_UP = re.compile(
    r"(?:(?:cd|export|module|(?:conda|mamba|micromamba) activate)\s[^;&|]*"
    r"|(?:source|\.)\s+\S*(?:activate|rc|\.env)(?:\s[^;&|]*)?"
    r"|\w+=(?:[^\s;&|\"']|\"[^\"]*\"|'[^']*')*);?"
)
_OPENS_A_BLOCK = re.compile(r"do|done|then|fi|(?:for|while|until|if)\s.*\s(?:do|then)")
_IN_THE_BACKGROUND = re.compile(r"(?<![&\\])\s*&\Z")


class Line(NamedTuple):
    """One run. A command that goes on over several lines has the `number` of its first."""

    number: int
    command: str


def parse_lines(text: str, source: str) -> list[Line]:
    """Without blank lines and comments. What could not work as a run of its own is refused."""
    lines = []
    for number, joined in _joined(without_prompts(text)):
        # With its last &, the shell would end at once, and with 0.
        command = _IN_THE_BACKGROUND.sub("", joined)
        if not command:
            continue
        if problem := _problem(command):
            raise BadInput(f"{source}, line {number}: {problem}")
        lines.append(Line(number, command))
        if len(lines) > MOST_RUNS:
            raise BadInput(f"{source} is over the limit of {MOST_RUNS:,} commands. Split it.")
    if not lines:
        raise BadInput(f"{source} has no commands. Put one on each line.")
    return lines


def _joined(text: str) -> Iterator[tuple[int, str]]:
    """A backslash at the end of a line continues it, as in a script."""
    parts: list[str] = []
    for number, line in enumerate([*text.split("\n"), ""], 1):
        if not parts and line.lstrip().startswith("#"):
            continue
        line = line.rstrip()
        if (len(line) - len(line.rstrip("\\"))) % 2:
            parts.append(line[:-1])
        else:
            yield number - len(parts), "".join([*parts, line]).strip()
            parts = []


def _problem(command: str) -> str | None:
    if "\0" in command:
        return "this is not UTF-8 text. Save the file as UTF-8."
    if len(command.encode()) > MOST_COMMAND_BYTES:
        limit = format_size(MOST_COMMAND_BYTES)
        return f"the command is over the limit of {limit}. Put it in a script."
    if _NAMES_A_GPU.search(command):
        return f"it sets {VISIBLE}, and would leave the GPU that is leased for it. Remove that."
    if _ONLY_SETS_UP.fullmatch(command):
        return (
            "each line has a shell of its own, so this would not reach the others. Do it before "
            "`gpuyard batch`, or join it to each command with &&."
        )
    if _OPENS_A_BLOCK.fullmatch(command):
        return (
            "each line is a run of its own, so a loop cannot span lines. Have the loop echo the "
            "commands, and pipe those to `gpuyard batch -`."
        )
    return None
