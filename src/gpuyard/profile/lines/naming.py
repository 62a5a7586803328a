"""Giving sites and kernels their numbers in a recording, with their source and readable names."""

import ctypes
import linecache
import os
import sys
from contextlib import suppress
from functools import lru_cache, partial

from msgspec.structs import replace

from gpuyard.host.caller import with_callers_files
from gpuyard.profile.lines.join import NO_SITE
from gpuyard.profile.lines.sites import site_of
from gpuyard.profile.lines.stacks import Frame, Stack
from gpuyard.profile.recording.traces import KernelName, Site, Trace

_MOST_NAME = 400
_KNOWN_STACKS = 4096


class Names:
    """Only those that a trace uses are written."""

    def __init__(self) -> None:
        self._sites: dict[Site, int] = {}
        self._kernels: dict[str, int] = {}
        self._unwritten_sites: dict[int, Site] = {}
        self._unwritten_kernels: dict[int, KernelName] = {}
        self.site_id = lru_cache(_KNOWN_STACKS)(self._site_id)

    def kernel_id(self, mangled: str) -> int:
        """The same for the same name."""
        if mangled not in self._kernels:
            number = self._kernels[mangled] = len(self._kernels)
            self._unwritten_kernels[number] = KernelName(number, _demangled(mangled)[:_MOST_NAME])
        return self._kernels[mangled]

    def waits(self, stack: Stack, folder: str) -> bool:
        """Whether a thread with this stack does nothing but wait."""
        site = site_of(stack, partial(_source, folder))
        return site is None or site.cause == "waiting"

    def new_in(self, trace: Trace) -> list[Site | KernelName]:
        """The records that must stand before it."""
        sites = (self._unwritten_sites.pop(one.site, None) for one in trace.lines)
        kernels = (self._unwritten_kernels.pop(one.kernel, None) for one in trace.kernels)
        return [record for record in (*sites, *kernels) if record]

    def _site_id(self, stack: Stack, folder: str) -> int:
        if (site := site_of(stack, partial(_source, folder))) is None:
            return NO_SITE
        if site not in self._sites:
            number = self._sites[site] = len(self._sites)
            self._unwritten_sites[number] = replace(site, id=number, file=_shown(folder, site.file))
        return self._sites[site]


def _path(folder: str, file: str) -> str:
    return file if file.startswith("<") else os.path.normpath(os.path.join(folder, file))


def _shown(folder: str, file: str) -> str:
    """IPython's name for a cell, as in its tracebacks."""
    with suppress(KeyError, AttributeError, TypeError):
        return str(sys.modules["IPython"].get_ipython().compile.format_code_name(file)[1])
    return _path(folder, file)


def _source(folder: str, frame: Frame) -> str:
    """A notebook's cells are in linecache too."""
    with with_callers_files():
        return linecache.getline(_path(folder, frame.file), frame.line)


def _demangled(name: str) -> str:
    with suppress(OSError):
        demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
        demangle.restype = ctypes.c_void_p
        if name.startswith("_Z") and (text := demangle(name.encode(), None, None, None)):
            name = ctypes.string_at(text).decode(errors="replace").removeprefix("void ")
            ctypes.CDLL(None).free(ctypes.c_void_p(text))
    return name
