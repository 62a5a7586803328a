"""What `profile --lines` adds to a recording. Those that have any of it are of version 2."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct

Cause = Literal[
    "workers", "loading", "cpu", "file", "copy", "waiting", "launches", "sync", "compiling"
]
Seconds = Annotated[float, Meta(ge=0, le=1e9)]
Estimate = Annotated[float, Meta(ge=-1e9, le=1e9)]


class Site(Struct, frozen=True, kw_only=True, omit_defaults=True, tag="site"):
    """A line of the user's, and the library `call` beneath it. Its stack may show a `cause`."""

    id: int = 0
    file: str
    line: int
    function: str
    source: str = ""
    call: str | None = None
    cause: Cause | None = None


class KernelName(Struct, frozen=True, tag="kernel"):
    """Stands before the first use of its `id`."""

    id: int
    name: str


class LineTime(Struct, frozen=True, array_like=True, gc=False):
    """The `seconds` at a site. For some the counters showed the GPU `still`, and some were traced.

    Of the traced ones, the GPU ran no kernel for `idle_s`: partly while it was `copying`, or in
    `brief` gaps between launches. Those three are estimates, and can be below 0.
    """

    site: int
    seconds: Seconds
    still_s: Seconds
    traced_s: Seconds
    idle_s: Estimate
    copying_s: Estimate
    brief_s: Estimate


class KernelTime(Struct, frozen=True, array_like=True, gc=False):
    """The launches of one kernel with so many blocks."""

    kernel: int
    blocks: int
    seconds: Seconds


class Trace(Struct, frozen=True, kw_only=True, omit_defaults=True, tag="trace"):
    """A device over the `seconds` before `time`. The other times are within `traced_s`.

    `kernel_s` adds up all kernels, and `wide_s` each by the share of the SMs that it could cover.
    """

    uuid: str
    time: float
    seconds: Seconds
    traced_s: Seconds = 0
    idle_s: Seconds = 0
    copying_s: Seconds = 0
    kernel_s: Seconds = 0
    wide_s: Seconds = 0
    lines: tuple[LineTime, ...] = ()
    kernels: tuple[KernelTime, ...] = ()


class Untraced(Struct, frozen=True, tag="untraced"):
    """What is missing, and why."""

    note: str


class Tracing(NamedTuple):
    """All of that for one device."""

    traces: Sequence[Trace]
    sites: Mapping[int, Site]
    kernels: Mapping[int, str]
