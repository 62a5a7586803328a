"""A replica's variables and volumes, with what they take from our environment and from files."""

import io
import os
import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

from dotenv.parser import parse_stream
from msgspec.structs import replace

from gpuyard.fitting.workload import Volume, Workload
from gpuyard.fitting.workloads import require_variable_names
from gpuyard.formats.pasted import without_shell_lines
from gpuyard.host.caller import as_caller
from gpuyard.host.files import read_text
from gpuyard.model.errors import BadInput

_MAX_FILE_BYTES = 1 << 17  # which Linux allows for one variable
_PLACEHOLDER = r"\{(?P<own>port|replica)\}"
_NAME = r"\$\{(?!(?:port|replica)\})"  # the opening of one
_DEFAULT = r"(?P<if>:?-)(?P<default>(?:[^{}]|\{port\}|\{replica\})*)"
_VARIABLE = rf"{_NAME}(?P<name>[A-Za-z_]\w*)(?:{_DEFAULT})?\}}"
_OTHER_FORM = rf"(?P<other>{_NAME}[A-Za-z_]\w*)"
_EITHER = re.compile(rf"(?P<escape>\$\$\{{)|{_VARIABLE}|{_PLACEHOLDER}|{_OTHER_FORM}", re.ASCII)


class Filling:
    """What `{port}`, `{replica}` and `${NAME}` stand for in one replica."""

    def __init__(self, workload: Workload, replica: int, port: int | None, folder: Path) -> None:
        self._workload, self._replica, self._folder = workload, replica, folder
        self._own = {"port": str(port), "replica": str(replica)}

    @property
    def command(self) -> list[str]:
        """`${NAME}` stays in it, for a shell that it may start."""
        return list(map(self._with_own, self._workload.command))

    @property
    def container_args(self) -> list[str]:
        """The flags for its engine."""
        return list(map(self._with_own, self._workload.container_args))

    @property
    def given_env(self) -> dict[str, str]:
        """Those of its files in their order, and over them those of `env`."""
        env = {name: self._filled(value) for name, value in self._workload.env.items()}
        return self._from_files | env

    @cached_property
    def _from_files(self) -> dict[str, str]:
        env: dict[str, str] = {}
        for file in self._workload.env_files:
            env |= read_env_file(self._path(file), os.environ)
        return env

    @property
    def image(self) -> str:
        """Empty if it has none."""
        image = self._filled(self._workload.image or "")
        if self._workload.image and (not image or image.startswith("-")):
            raise BadInput(
                f"{self._workload.name}: {image!r} is not an image. Check its variables."
            )
        return image

    @property
    def env(self) -> dict[str, str]:
        """With those that say which replica it is."""
        return self.given_env | replica_env(self._workload.name, self._replica)

    @property
    def volumes(self) -> list[Volume]:
        """With full paths."""
        filled = (
            replace(one, source=self._filled(one.source), target=self._filled(one.target))
            for one in self._workload.volumes
        )
        volumes = [replace(v, source=str(self._path(v.source))) if v.is_path else v for v in filled]
        for one in volumes:
            if not one.source or re.search("[:,]", one.source + one.target):
                raise BadInput(
                    f"{self._workload.name}: no engine can mount {one.source!r} at {one.target}. "
                    "Give paths without `:` or `,`."
                )
        return volumes

    def _path(self, text: str) -> Path:
        home = (as_caller(os.environ)["env"].get("HOME") or "~") if re.match("~(/|$)", text) else ""
        return self._folder / os.path.expanduser(home + text[1:] if home else text)

    def _with_own(self, text: str) -> str:
        return re.sub(_PLACEHOLDER, lambda match: self._own[match["own"]], text)

    def _filled(self, text: str) -> str:
        """In one pass, so that nothing in a value is replaced in turn."""
        return _EITHER.sub(self._value, text)

    def _value(self, match: re.Match[str]) -> str:
        if match["other"]:
            raise BadInput(
                f"{self._workload.name}: {match[0]}… is of a form that gpuyard does not replace. "
                "Write ${NAME} or ${NAME:-text}, or $${ for the text itself."
            )
        if not match["name"]:
            return "${" if match["escape"] else self._own[match["own"]]
        value = os.environ.get(match["name"], self._from_files.get(match["name"]))
        if match["if"] and (value is None or (not value and match["if"] == ":-")):
            return self._with_own(match["default"])
        if value is None:
            dropped = " sudo drops variables." if "SUDO_UID" in os.environ else ""
            raise BadInput(
                f"{self._workload.name} takes {match[0]} from the environment, where it is not "
                f"set.{dropped} Export it, or put its value in an env-file."
            )
        return value


def replica_env(name: str, replica: int) -> dict[str, str]:
    """What tells a replica which it is."""
    return {"GPUYARD_WORKLOAD": name, "GPUYARD_REPLICA": str(replica)}


def read_env_file(path: Path, environ: Mapping[str, str]) -> dict[str, str]:
    """A name with no `=` is taken from `environ`. An error shows no line, which may be a secret."""
    env, text = {}, without_shell_lines(read_text(path, _MAX_FILE_BYTES))
    for name, value, (said, line), is_broken in parse_stream(io.StringIO(text, newline=None)):
        where = f"{path}, line {line + said[: -len(said.lstrip()) or None].count(chr(10))}"
        if (
            is_broken
            or "\0" in said
            or (name and not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII))
        ):
            raise BadInput(f"{where}: this is not NAME=value. Check its name and its quotes.")
        try:
            require_variable_names([name] if name else [])
        except BadInput as error:
            raise BadInput(f"{where}: {error}") from None
        if name and (value := environ.get(name) if value is None else value) is not None:
            env[name] = value
    return env
