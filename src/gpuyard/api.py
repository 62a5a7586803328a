"""The loop as functions, for programs. Each does what the command of its name does."""

import json
import os
import time
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

import pynvml
from msgspec import Struct

from gpuyard.driver.node import Node
from gpuyard.host.files import read_text
from gpuyard.metrics.sampler import Sample, Sampler
from gpuyard.mig.apply.change import Options, change, preview
from gpuyard.mig.config.config_goal import config_goal
from gpuyard.mig.config.parse import read_config
from gpuyard.mig.plan.steps import Goal, Plan
from gpuyard.model.arguments import require_number, require_sizing
from gpuyard.model.errors import BadInput, GpuyardError
from gpuyard.mpi.mapping import Score

if TYPE_CHECKING:
    from contextlib import AbstractContextManager

    from gpuyard.profile.analysis import Report
    from gpuyard.profile.in_process import Recording

_DAY_S = 86400
_P = ParamSpec("_P")
_R = TypeVar("_R")

ConfigSource = str | Path | Mapping[str, Any]


class Packing(Struct, frozen=True, kw_only=True):
    """`config` is for `plan` and `apply`. Each assignment is (workload, GPU, profile or None)."""

    gpus_used: int
    optimal: bool
    config: dict[str, Any]
    assignments: tuple[tuple[str, int, str | None], ...]


class Placement(Struct, frozen=True, kw_only=True):
    """For each rank its slot, node × GPUs per node + GPU; and the congestion before and after."""

    mapping: tuple[int, ...]
    before: Score
    after: Score


def _own_errors(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """The system's and the driver's errors reach the caller as GpuyardErrors."""

    @wraps(function)
    def call(*args: _P.args, **keywords: _P.kwargs) -> _R:
        try:
            return function(*args, **keywords)
        except (OSError, pynvml.NVMLError) as error:
            raise GpuyardError(f"{function.__name__} failed: {error}.") from error

    return call


@_own_errors
def sample(node: Node, window_s: float = 0.2) -> Sample:
    """Every GPU and MIG device, with its activity over the next `window_s`."""
    require_number("window_s", window_s, 0, _DAY_S)
    with Sampler(node, window_s) as sampler:
        time.sleep(window_s)
        return sampler.settled_sample()


@_own_errors
def report(
    path: str | Path, *, max_slowdown: float = 1.2, memory_bytes: int | None = None
) -> "Report":
    """The verdicts and slices of a recording or log."""
    from gpuyard.profile.analysis import analyse
    from gpuyard.profile.load import load_run

    require_sizing(max_slowdown, memory_bytes)
    return analyse(load_run(_path(path)), max_slowdown, memory_bytes)


def record(
    node: Node, path: str | Path | None = None, *, lines: bool = True
) -> "AbstractContextManager[Recording]":
    """Record this process for a `with` block, as `profile --lines` does. `path` keeps that."""
    from gpuyard.profile.in_process import record_block

    return record_block(node, None if path is None else Path(_path(path)), lines)


@_own_errors
def plan(node: Node, config: ConfigSource, label: str | None = None) -> Plan:
    """The steps that `apply` would take. `config` is a mig-parted file, or its contents as data."""
    return preview(node, _goal(config, label))[0]


@_own_errors
def apply(node: Node, config: ConfigSource, label: str | None = None, *, wait_s: float = 0) -> Plan:
    """Change what differs, all of it or none. It never asks, ends a job, or resets a GPU."""
    require_number("wait_s", wait_s, 0)
    return change(node, _goal(config, label), Options(wait_s=wait_s, adopts=True))


@_own_errors
def fit(node: Node, workloads: str | Path, *, keep_whole: int = 0) -> Packing:
    """The fewest GPUs of the node for a file of workloads."""
    from gpuyard.fitting.workflow import HEADROOM, config_of, read_inputs

    require_number("keep_whole", keep_whole, 0, kind=Integral)
    inputs = read_inputs(node, _path(workloads))
    packed = inputs.fit(soft=False, headroom=HEADROOM, keep_whole=keep_whole)
    return Packing(
        gpus_used=packed.gpus_used,
        optimal=packed.optimal,
        config=config_of(inputs, packed),
        assignments=tuple(
            (one.workload.name, one.gpu, one.slot.profile.name if one.slot.profile else None)
            for one in packed.assignments
        ),
    )


@_own_errors
def map_ranks(
    node: Node, traffic: Sequence[Sequence[float]], *, nodes: int | None = None
) -> Placement:
    """The best GPU for each rank, on nodes like this one. `traffic[i][j]` is bytes from i to j."""
    import numpy as np

    from gpuyard.mpi.launch.per_rank import job_topology
    from gpuyard.mpi.traffic import Traffic
    from gpuyard.mpi.tuning import planned_default, tune

    if nodes is not None:
        require_number("nodes", nodes, 0, kind=Integral)
    try:
        matrix = np.asarray(traffic, dtype=float)
    except (TypeError, ValueError, OverflowError):
        matrix = np.empty(0)
    if matrix.ndim != 2 or not 0 < matrix.shape[0] == matrix.shape[1]:
        raise BadInput("traffic must be a square matrix of numbers, with a row for each rank.")
    if not (np.isfinite(matrix) & (matrix >= 0)).all():
        raise BadInput("traffic must be bytes: finite, and 0 or more.")
    topology, (senders, receivers) = job_topology(node), matrix.nonzero()
    default, count = planned_default(len(matrix), len(topology.gpus), nodes)
    sent = Traffic.of(len(matrix), senders, receivers, matrix[senders, receivers])
    tuning, _ = tune(sent, topology, default, spare_nodes=count, simulated=node.host.simulated)
    return Placement(mapping=tuning.mapping, before=tuning.before, after=tuning.after)


def _goal(config: ConfigSource, label: str | None) -> Goal:
    if not isinstance(label, str | None):
        raise BadInput(f"label must be text, not {label!r}.")
    if not isinstance(config, Mapping):
        return config_goal(read_config(read_text(_path(config)), str(config), label))
    try:
        text = json.dumps(dict(config), indent=1)
    except (TypeError, ValueError, RecursionError) as error:
        raise BadInput(f"the config must be plain dicts, lists and values: {error}.") from None
    return config_goal(read_config(text, "the config", label))


def _path(path: str | Path) -> str:
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise BadInput(f"{path!r} is not the path of a file.")
    return os.fspath(path)
