"""The file of commands."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from gpuyard.batch.quoting import mask
from gpuyard.formats.pasted import with_plain_spaces, without_prompt
from gpuyard.model.errors import BadInput
from gpuyard.model.units import MIB, format_size
from gpuyard.model.visible import VISIBLE

MOST_FILE_BYTES = 16 * MIB
MOST_RUNS = 100_000
MOST_COMMAND_BYTES = 1 << 16

_NAMES_A_GPU = re.compile(rf"\b{VISIBLE}=[\"']?(?:[0-9]|GPU-|MIG-)")
_COMMENT = re.compile(r"(?<![^\s;&|])#")
_GOES_ON = re.compile(r"(?:&&|\|\||\||\\)\Z")
_SETS_UP = re.compile(
    r"(?:cd|pushd|export|module (?:load|add|use)|spack load|(?:conda|\w*mamba|pyenv) activate)\s.*"
    r"|(?:source|\.)\s+\S*(?:activate|rc|env|setup)(?:\.sh)?(?:\s.*)?"
    r"|\w+\+?=\S*(?:\s+\w+\+?=\S*)*"
)
# After a command, these tidy up or are work themselves.
_MAY_SET_UP = re.compile(
    r"(?:set|unset|declare|readonly|alias|shopt|trap|ulimit|umask|module|ml)\s.*"
    r"|(?:source|\.)\s+\S+"
)
_EVALS_A_HOOK = re.compile(r"""eval "?\$\([^|]* (?:shell.bash hook|shell hook|init)\b[^|]*\)"?""")
_IF_IT_FAILS = re.compile(r"\|\|\s*(?:\{[^{}]*\}|[^;&]*)")
_OPENS_A_BLOCK = re.compile(r"do|done|then|fi|(?:for|while|until|if)\s.*\s(?:do|then)")
_SPANS_LINES = re.compile(r"[{(]\Z|\A[})]|\Acase\s.*\sin\Z|(?<!<)<<(?!<)")
_INTO_TEE = re.compile(r"(?<!\|)\|&?\s*(?:\S*/)?tee(?!\S)")
_BREAKS_A_PIPE = re.compile(r"(?:\A|[;&(])\s*yes\b|\|\s*head\b")
_WAITS = re.compile(r"wait(?![^\s;&|])")
_OF_A_SCRIPT = re.compile(r"set(?: [-+]?\w+)+|")


class Line(NamedTuple):
    """One run. A command that goes on over several lines has the `number` of its first.

    Each `wait` in the file begins a new `stage`.
    """

    number: int
    command: str
    stage: int = 0

    @property
    def kind(self) -> str:
        """The same for runs of one program."""
        return re.sub(r"[0-9.]+", "", " ".join(self.command.split(maxsplit=2)[:2]))

    @property
    def wants_pipefail(self) -> bool:
        """A `tee` must not hide the failure before it. But `yes` and `head` end a pipe by one."""
        masked = mask(self.command).text
        return bool(_INTO_TEE.search(masked)) and not _BREAKS_A_PIPE.search(masked)


def parse_lines(text: str, source: str) -> list[Line]:
    """Without blank lines and comments. What could not work as a run of its own is refused."""
    lines, stage = [], 0
    for number, code, comment in _joined(with_plain_spaces(text)):
        if re.search(r"[^&]&\Z", mask(code).text):  # its shell would end at once, and with 0
            code = code[:-1].rstrip()
        if _WAITS.match(code):
            stage += 1
            if len(_steps(code)) == 1:
                continue
        if _OF_A_SCRIPT.fullmatch(code):
            continue
        if problem := _problem(code, comment):
            raise BadInput(f"{source}, line {number}: {problem}")
        lines.append(Line(number, f"{code} {comment}".rstrip(), stage))
        if len(lines) > MOST_RUNS:
            raise BadInput(f"{source} is over the limit of {MOST_RUNS:,} commands. Split it.")
    if not lines:
        raise BadInput(f"{source} has no commands. Put one on each line.")
    return lines


def _joined(text: str) -> Iterator[tuple[int, str, str]]:
    """Each command's first line, its code and its last comment. It goes on as in a script.

    A line in its midst that is commented out is passed over, where a shell would end it there.
    """
    first, code = 0, ""
    for number, line in enumerate([*text.split("\n"), ""], 1):
        if not code:
            first, line = number, without_prompt(line)
        elif line.lstrip().startswith("#") and line.rstrip().endswith("\\"):
            continue
        code, comment = (code + line).strip(), ""
        if len(code) > MOST_COMMAND_BYTES:
            yield first, code, comment
            return
        if found := _COMMENT.search(mask(code).text):
            code, comment = code[: found.start()].rstrip(), code[found.start() :]
        if not (line.strip() and _GOES_ON.search(mask(code).text)):
            yield first, code, comment
            code = ""
        else:
            code = code[:-1] if code.endswith("\\") else f"{code} "


def _steps(code: str) -> list[str]:
    """Masked, and without what is done only if one fails."""
    steps = re.split(r"&&|;", _IF_IT_FAILS.sub("", mask(code).text).rstrip("; "))
    return [step.strip() for step in steps]


def _only_sets_up(code: str) -> bool:
    """Whether it ends in a step for later commands. A cd that leads back is none."""
    *before, last = steps = _steps(code)
    if "|" in last or ")" in last:
        return False
    if all(_SETS_UP.fullmatch(step) or _MAY_SET_UP.fullmatch(step) for step in steps):
        return True
    leads_back = last.startswith("cd ") and any(step.startswith("cd ") for step in before)
    return bool(_EVALS_A_HOOK.fullmatch(code) or (_SETS_UP.fullmatch(last) and not leads_back))


def _problem(code: str, comment: str) -> str | None:
    command = code + comment
    if "\0" in command:
        return "this is not UTF-8 text. Save the file as UTF-8."
    if len(command.encode()) > MOST_COMMAND_BYTES:
        limit = format_size(MOST_COMMAND_BYTES)
        return f"the command is over the limit of {limit}. Put it in a script."
    if _NAMES_A_GPU.search(code):
        return f"it sets {VISIBLE}, and would leave the GPU that is leased for it. Remove that."
    if _only_sets_up(code):
        return (
            "each line has a shell of its own, so this would not reach the others. Do it before "
            "`gpuyard batch`, or join it to each command with &&. Run a script with bash."
        )
    if _OPENS_A_BLOCK.fullmatch(code):
        return (
            "each line is a run of its own, so a loop or an `if` cannot span lines. Have it echo "
            "the commands, and pipe those to `gpuyard batch -`."
        )
    if _SPANS_LINES.search(mask(code).text) or mask(code).is_open:
        return (
            "each line is a run of its own, so a quote, a bracket or a here-document cannot span "
            "lines. Close it, or put that part in a script."
        )
    return None
