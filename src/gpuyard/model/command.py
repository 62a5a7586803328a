"""What may be kept or passed on of a command line, whose arguments can hold secrets."""

import re
from collections.abc import Sequence

_MAX_NAME = 64
_PLAIN = re.compile(r"(?:[^=:]*/)?(\w[\w.+-]*)")  # a word or a path; no flag, variable or URL
_SECRET = r"(?i:(?<![a-z])(?:api-?key|key|token|secret|password|passwd|credentials?|auth))"
_SECRET_FLAG = re.compile(rf"-[\w.-]*{_SECRET}")
_VALUE = r"""(?:"[^"]*"|'[^']*'|[^\s"']+)"""
_SECRETS_IN_A_WORD = (
    re.compile(rf"({_SECRET}=){_VALUE}"),
    re.compile(rf'({_SECRET}": ?")[^"]+'),  # in JSON
    re.compile(rf"((?<!\S){_SECRET_FLAG.pattern}\s+|\bBearer\s+)(?!-){_VALUE}"),
    re.compile(r"(://)[^/\s@]+(?=@)"),
)
_HIDDEN = "***"


def process_name(command: str) -> str:
    """The program, and its first word if that is a plain one: `vllm serve`, `python train.py`."""
    program, *words = command.split()[:2] or ["?"]
    first = [plain[1] for word in words if (plain := _PLAIN.fullmatch(word))]
    return " ".join([program.partition("=")[0].rpartition("/")[2], *first])[:_MAX_NAME]


def job_name(command: str) -> str:
    """`process_name`, and the script or module that stands behind a flag or a launcher."""
    name, words = process_name(command), command.split()[1:3]
    if len(words) < 2 or not (plain := _PLAIN.fullmatch(words[1])):
        return name
    if words[0] == "-m" and name.startswith("python"):
        return f"{name} -m {plain[1]}"
    scripts = (".py", ".sh")
    return (
        f"{name} {plain[1]}" if plain[1].endswith(scripts) and not name.endswith(scripts) else name
    )


def without_secrets(argv: Sequence[str]) -> tuple[str, ...]:
    """With `***` for each value that is named as a key, token or password, and a URL's login."""
    shown = []
    for before, word in zip(("", *argv), argv, strict=False):
        if _SECRET_FLAG.fullmatch(before) and not word.startswith("--"):
            word = _HIDDEN
        for secret in _SECRETS_IN_A_WORD:
            word = secret.sub(rf"\1{_HIDDEN}", word)
        shown.append(word)
    return tuple(shown)
