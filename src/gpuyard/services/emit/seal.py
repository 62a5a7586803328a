"""Knowing an emitted file that nobody has edited, since users add volumes and services to them."""

from hashlib import blake2b
from pathlib import Path

from gpuyard.host.files import unreadable
from gpuyard.model.errors import BadInput

_SEAL = "# Written by `gpuyard fit --emit`, which replaces it only while it is unedited: "


def sealed(text: str) -> str:
    """`text`, and a last line with its digest. It is a comment in every format."""
    return f"{text}{_SEAL}{blake2b(text.encode(), digest_size=6).hexdigest()}\n"


def require_unedited(path: Path) -> None:
    """Refuse to replace any file but one that is as it was sealed."""
    try:
        text = path.read_text("utf-8", errors="replace")
    except FileNotFoundError:
        return
    except OSError as error:
        raise unreadable(path, error) from None
    if text and text != sealed(text.rpartition(_SEAL)[0]):
        raise BadInput(
            f"{path} is not as `fit --emit` left it, so it is left as it is, and nothing was "
            "written. Give -o another folder, or remove the file first."
        )
