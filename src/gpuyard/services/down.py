"""`down` and `logs`, which need only to know a file, and so work with one that has faults."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

from gpuyard.fitting.notes import listed
from gpuyard.fitting.project import Project, project_of, read_document
from gpuyard.fitting.workloads import workloads_in
from gpuyard.host.host import Host
from gpuyard.host.leases import read_leases
from gpuyard.model.errors import BadInput, GpuyardError
from gpuyard.model.tell import Tell
from gpuyard.model.units import counted
from gpuyard.services.difference import key_of, named
from gpuyard.services.logs import LogReader, last_lines, prefixed
from gpuyard.services.records import Key, Records, files_of, project_started_from
from gpuyard.services.running import (
    LockIsStopped,
    end_orphans,
    project_lock,
    replicas_of,
    stop_replicas,
)
from gpuyard.services.up_view import names
from gpuyard.ui.terminal import plain

_FOLLOW_S = 0.2


def known_project(host: Host, file: str) -> Project:
    """A file that is gone or broken is known by the replicas that were started from it."""
    document = None
    try:
        workloads_in(document := read_document(file))
        return project_of(file, document)
    except BadInput:
        project = project_of(file, None)
        if file != "-" and (last := project_started_from(host, project.file)):
            return project._replace(id=last)
        if (
            document is None
            or not isinstance(document.data, dict)
            or "workloads" not in document.data
        ):
            raise
    return project_of(file, document)


def down(host: Host, project: Project, tell: Tell) -> str:
    """Stop its replicas. An `up` that is at work then gives up, and lets the lock go."""
    stopped = _stop(host, project)
    with ExitStack() as locked:
        with suppress(LockIsStopped):
            lock = project_lock(host, project, tell, lambda: stopped.update(_stop(host, project)))
            locked.enter_context(lock)
        stopped |= _stop(host, project)
        end_orphans(host, project, tell)
        records = Records(host, project.id)
        for record in records.every():
            records.settle(record)
    if units := replicas_of(host, project):
        raise GpuyardError(
            f"{names(map(key_of, units))}: still running, under systemd. Stop their target with "
            "`systemctl stop`."
        )
    if not stopped:
        files = files_of(host, read_leases(host).all_holders)
        return "No replica of this file runs." + f" Those of {listed(files)} do." * bool(files)
    return f"Stopped {counted(len(stopped), 'replica')}. Their logs stay in {records.folder}."


def _stop(host: Host, project: Project) -> set[Key]:
    holders = [one for one in replicas_of(host, project) if one.manager != "systemd"]
    stop_replicas(host, holders)
    return set(map(key_of, holders))


def logs(
    host: Host, project: Project, name: str | None, tail: int | None, follows: bool
) -> Iterator[str]:
    """Of all its replicas, of a workload's, or of one. It `follows` those that start later too."""
    records = Records(host, project.id)

    def chosen() -> dict[str, Path]:
        keys = (record.key for record in records.every())
        return {plain(named(k)): records.log_of(k) for k in keys if name in (None, k[0], named(k))}

    if not (paths := chosen()):
        if every := records.every():
            raise BadInput(f"{name!r} has no log. These have: {names(one.key for one in every)}.")
        raise GpuyardError(
            "`up` has started nothing from this file on this node, so there is no log."
        )
    width, readers = max(map(len, paths)), {}
    for label, path in paths.items():
        if not follows:
            yield prefixed(label, width, last_lines(path, tail))
            continue
        readers[label] = LogReader(path)
        yield prefixed(label, width, deque(readers[label].all_lines(), maxlen=tail))
    changed = records.folder.stat().st_mtime_ns
    while follows:
        time.sleep(_FOLLOW_S)
        if changed != (changed := records.folder.stat().st_mtime_ns):
            readers |= {
                one: LogReader(path) for one, path in chosen().items() if one not in readers
            }
        yield "".join(prefixed(label, width, one.all_lines()) for label, one in readers.items())
