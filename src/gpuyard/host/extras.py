"""How to install one of gpuyard's extras. That takes the path of a clone: no index has gpuyard."""

import json
import shlex
import sys
from pathlib import Path

_PLACEHOLDER = "/path/to/clone/of/gpuyard"


def install_command(extra: str) -> str:
    """The command that adds `extra` to the environment that is running."""
    clone, editable = _installed_from() or (_PLACEHOLDER, False)
    pip = [sys.executable, "-m", "pip", "install", *(["-e"] if editable else [])]
    return shlex.join([*pip, f"{clone}[{extra}]"])


def _installed_from() -> tuple[Path, bool] | None:
    """The folder that the installer recorded, if it is still there, and whether it is editable."""
    from importlib import metadata  # slow to import, and `status` seldom needs it
    from urllib.parse import unquote, urlsplit

    try:
        record = json.loads(metadata.distribution("gpuyard").read_text("direct_url.json") or "")
        url = urlsplit(record["url"])
        folder = Path(unquote(url.path))
        if url.scheme == "file" and (folder / "pyproject.toml").is_file():
            return folder, bool(record.get("dir_info", {}).get("editable"))
    except (metadata.PackageNotFoundError, OSError, ValueError, KeyError):
        pass
    return None
