"""Telling a desktop from the jobs on a GPU. A job may draw too, as a renderer does."""

import re
from collections.abc import Collection, Sequence

from gpuyard.model.gpu import Process
from gpuyard.model.units import GIB, MIB

_DISPLAY_SERVERS = re.compile(
    r"X|Xorg(\.bin)?|Xwayland|gnome-shell|gnome-remote-desktop-daemon|kwin_(x11|wayland)"
    r"|plasmashell|cinnamon|cosmic-comp|Hyprland|sway|weston|niri|wayfire|labwc|gamescope"
)
_MOST_DRAWING_BYTES = GIB
_MOST_COMPUTING_BYTES = 256 * MIB  # a browser may compute as well; a CUDA job holds more


def displays_among(
    processes: Sequence[Process], drawing: Collection[int], computing: Collection[int]
) -> set[int]:
    """The pids of display servers, and of the small programs that draw beside one.

    `drawing` and `computing` are the pids on the driver's two lists.
    """
    servers, small = set(), set()
    for process in processes:
        program = (process.command or "").partition(" ")[0].rpartition("/")[2]
        most = _MOST_COMPUTING_BYTES if process.pid in computing else _MOST_DRAWING_BYTES
        if process.pid in drawing and (process.memory_bytes or 0) < most:
            small.add(process.pid)
        unnamed = not program and process.pid in small and process.pid not in computing
        if unnamed or _DISPLAY_SERVERS.fullmatch(program):
            servers.add(process.pid)
    return servers | small if servers else set()
