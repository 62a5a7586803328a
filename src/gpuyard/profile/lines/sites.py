"""From a stack to the user's own line in it, and what that line waits for. All of it is pure."""

import re
from collections.abc import Callable, Mapping

from gpuyard.profile.lines.stacks import Frame, Stack
from gpuyard.profile.recording.traces import Cause, Site

_INSTALLED = re.compile(r".*/(?:site|dist)-packages/")
_STANDARD = re.compile(r".*/lib(?:64)?/python3\.\d+t?/|<frozen ")
_GENERATED = re.compile(
    r"<(?!ipython-input)|.*/(?:torchinductor_\w+|huggingface/modules)/|.*/bin/[^/.]+$"
)
_LAUNCHERS = ("click", "typer", "hydra", "fire", "absl", "jsonargparse")
_INNER = ("<genexpr>", "<listcomp>", "<dictcomp>", "<setcomp>")
_TYPED = ("<string>", "<stdin>")
_MAY_BE_SECRET = re.compile(
    r"(?i)key|token(?!iz)|secret|passw|pwd|auth|bearer|login|credential|://"
)
_QUOTED = re.compile(r"""(["'])(?:\\.|(?!\1).)*(?:\1|$)""")
_MOST_SOURCE = 160

# Each is sought in `file:function` of the frames below the user's line, the first cause first.
_BY_LIBRARY: Mapping[Cause, str] = {
    "compiling": r"torch/_(dynamo/convert_frame|inductor/compile_fx)\.py|jax/_src/compiler\.py"
    r"|triton/compiler/|cupy/cuda/compiler\.py|numba/core/compiler\.py",
    "workers": r"utils/data/dataloader\.py:(_try_get_data|_get_data|_reset|_shutdown_workers)$"
    r"|utils/data/dataloader\.py:_get_iterator$",
    "file": r"torch/serialization\.py|safetensors/|/npyio\.py|/_npyio_impl\.py|pandas/io/|h5py/"
    r"|orbax/|/(shutil|gzip|zipfile/__init__|zipfile|tarfile|pickle)\.py|PIL/Image\.py:(open|save)$"
    r"|/logging/__init__\.py:(emit|flush)$|/pathlib.*:(read|write)_(text|bytes)$",
    "loading": r"utils/data/_utils/(fetch|pin_memory)\.py",
    "waiting": r"/threading\.py:(wait|acquire|join|_wait_for_tstate_lock)$|/queue\.py:(get|put)$"
    r"|/(selectors|socket|ssl|subprocess)\.py|concurrent/futures/_base\.py|multiprocessing/"
    r"|asyncio/runners\.py",
}
# Calls into C leave no frame, so these are sought in the line's own text.
_BY_SOURCE: Mapping[Cause, str] = {
    "waiting": r"\bsleep\(|\.acquire\(|\bwith\s.*(?i:lock|mutex)\w*\s*[:,]|\binput\("
    r"|\bselect\.select\(|\.recv\(",
    "file": r"\bopen\(|\.(read|readlines?|write|flush|tofile|fromfile)\(|\bfsync\(|\bpickle\.",
}


def site_of(stack: Stack, source_of: Callable[[Frame], str]) -> Site | None:
    """None for a stack that has nothing but Python's own frames."""
    if (at := _own_frame(stack)) is None:
        return None
    own, below, source = stack[at], stack[at + 1 :], source_of(stack[at]).strip()
    cause, call = _by_library(below)
    if cause is None and _by_library(stack[:at])[0] == "loading":
        cause = "loading"
    if cause is None:
        cause = next((c for c, text in _BY_SOURCE.items() if re.search(text, source)), None)
    shown = _masked(source)
    return Site(
        file=own.file,
        line=own.line,
        function=next((_function(f) for f in stack[at::-1] if not f.function.endswith(_INNER)), ""),
        source=shown if len(shown) <= _MOST_SOURCE else f"{shown[: _MOST_SOURCE - 1]}…",
        call=_name(call) if call else None,
        cause=cause,
    )


def _masked(source: str) -> str:
    """Without its quoted text, if any of that could be a secret."""
    return _QUOTED.sub(r"\1***\1", source) if _MAY_BE_SECRET.search(source) else source


def _own_frame(stack: Stack) -> int | None:
    """The innermost. Where all of a program is installed, its own package counts as the user's."""
    packages = (_package(frame) for frame in stack if _INSTALLED.match(frame.file))
    entry = next((package for package in packages if package not in _LAUNCHERS), None)
    tests: tuple[Callable[[Frame], bool], ...] = (
        is_own,
        lambda frame: frame.file in _TYPED and frame.file == stack[0].file,
        lambda frame: bool(_INSTALLED.match(frame.file)) and _package(frame) == entry,
        lambda frame: "/bin/" in frame.file,
    )
    found = (at for test in tests for at in reversed(range(len(stack))) if test(stack[at]))
    return next(found, None)


def is_own(frame: Frame) -> bool:
    """Python puts frames of its own between others, which have no line."""
    kinds = _INSTALLED, _STANDARD, _GENERATED
    return frame.line > 0 and not any(kind.match(frame.file) for kind in kinds)


def _by_library(frames: Stack) -> tuple[Cause | None, Frame | None]:
    """With the frame that shows it, or else the first that says anything."""
    for cause, pattern in _BY_LIBRARY.items():
        if found := [frame for frame in frames if re.search(pattern, _place(frame))]:
            return cause, found[0]
    telling = (
        f for f in frames if not re.search(r"wrap|decorate|_call_impl|^inner$", _function(f))
    )
    return None, next(telling, frames[0] if frames else None)


def _place(frame: Frame) -> str:
    return f"{frame.file}:{_function(frame)}"


def _function(frame: Frame) -> str:
    """Without its class, which py-spy gives from Python 3.11 on."""
    return frame.function.rpartition(".")[2]


def _package(frame: Frame) -> str:
    return _INSTALLED.sub("", frame.file).partition("/")[0]


def _name(frame: Frame) -> str:
    """`torch.serialization.save`."""
    path = _STANDARD.sub("", _INSTALLED.sub("", frame.file)).removesuffix(">")
    module = path.rpartition("/")[2] if path.startswith("/") else path
    module = module.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
    return f"{module}.{frame.function}"
