"""A tmux server that runs already starts a command itself, as no part of the job that asks."""

import re
import shutil
import subprocess
from collections.abc import Sequence

from gpuyard.host.caller import as_caller
from gpuyard.model.tell import Tell


def warn_of_tmux(argv: Sequence[str], tell: Tell) -> None:
    """Say so if `argv` calls tmux, and that would find a server."""
    called = re.search(r"(?:^|[\s/;&])tmux\b((?:\s+-[LS]\s*\S+)?)", " ".join(argv))
    if called and shutil.which("tmux"):
        ask = ["tmux", *called[1].split(), "list-sessions"]
        if subprocess.run(ask, capture_output=True, **as_caller()).returncode == 0:
            tell(
                "warning: tmux has a server already, which will run the command outside the lease "
                "and on no chosen device. Put `gpuyard run` inside tmux, or use --detach."
            )
