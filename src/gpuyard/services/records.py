"""What stays of the replicas of `up` in their user's private folder: a log and a record of each."""

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from hashlib import blake2b
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace
from platformdirs import user_state_path

from gpuyard.formats.stored import require_known_version
from gpuyard.host.caller import as_caller, caller_uid, with_callers_files
from gpuyard.host.files import PRIVATE, write_whole
from gpuyard.host.host import Host
from gpuyard.model.errors import GpuyardError
from gpuyard.model.lease import Holder
from gpuyard.run.keeping.service import Outcome
from gpuyard.services.slug import slug

VERSION = 1
Key = tuple[str, int]  # a replica's workload and number


class Record(Struct, frozen=True, kw_only=True):
    """A replica's last start from `file`, with a digest of its `definition`.

    Once it has `ended` for good, it has an `exit_code`. The `reason` is its keeper's for ending
    it, such as `failing` or `cancelled`.
    """

    version: int = VERSION
    file: str
    workload: str
    replica: int
    definition: str | None = None
    ended: float | None = None
    exit_code: int | None = None
    reason: str | None = None

    @property
    def key(self) -> Key:
        """Which it is."""
        return self.workload, self.replica

    @property
    def was_stopped(self) -> bool:
        """Whether someone wanted it to end."""
        return self.reason in ("cancelled", "stopped")

    @property
    def has_finished(self) -> bool:
        """Whether it came to its own end, and well."""
        return self.exit_code == 0 and self.reason is None

    @property
    def has_failed(self) -> bool:
        """Of one that no longer runs."""
        return not self.was_stopped and (self.exit_code != 0 or self.reason is not None)

    def __str__(self) -> str:
        if self.ended is None:
            return "was lost, as by a reboot or with its keepers"
        if self.reason == "failing":
            return f"was given up, after exiting with {self.exit_code} again and again"
        if self.reason:
            return "was stopped" if self.was_stopped else f"was ended by gpuyard ({self.reason})"
        return f"exited with {self.exit_code}"


class Records:
    """Those of one workloads file on one node."""

    def __init__(self, host: Host, project: str) -> None:
        self.folder = _node_folder(host) / project

    def log_of(self, key: Key) -> Path:
        """Where its output goes."""
        return self.folder / f"{slug(key[0])}-{key[1]}.log"

    def make(self) -> None:
        """Before anything is changed."""
        try:
            with with_callers_files():
                self.folder.parent.parent.mkdir(parents=True, exist_ok=True)
                for level in (self.folder.parent, self.folder):
                    level.mkdir(0o700, exist_ok=True)
                write_whole(self.folder / "writable", b".", PRIVATE)
                (self.folder / "writable").unlink()
        except (OSError, GpuyardError) as error:
            raise GpuyardError(
                f"the replicas' logs cannot be kept in {self.folder}: {str(error).rstrip('.')}.\n"
                "Nothing was changed. Free some room, or set XDG_STATE_HOME to another folder."
            ) from None

    def write(self, record: Record, outcome: Outcome | None = None) -> None:
        """At its start, and at its end."""
        if outcome:
            ended = round(time.time(), 3)
            record = replace(record, ended=ended, exit_code=outcome.code, reason=outcome.reason)
        with with_callers_files():
            path = self.log_of(record.key).with_suffix(".json")
            write_whole(path, msgspec.json.encode(record) + b"\n", PRIVATE)

    def read(self, key: Key) -> Record | None:
        """None for one that has never been started."""
        return read_record(self.log_of(key).with_suffix(".json"))

    def every(self) -> list[Record]:
        """By name and number."""
        return _read_all(self.folder.glob("*.json"))

    def settle(self, record: Record) -> None:
        """Nobody wants it any more, so how it ended no longer counts."""
        if not record.was_stopped:
            with suppress(GpuyardError):
                self.write(record, Outcome(record.exit_code or 0, "stopped"))


def failed_replicas(host: Host) -> list[Record]:
    """The caller's that have ended for good by a failure, of every file."""
    found = _read_all(_node_folder(host).glob("*/*.json"))
    return [record for record in found if record.ended and record.has_failed]


def files_of(host: Host, holders: Iterable[Holder]) -> list[str]:
    """Those from which `up` has started any of these for the caller."""
    own = (one for one in holders if one.uid == caller_uid() and one.manager == "up")
    keys = {one.project or "": (one.workload or "", one.replica or 0) for one in own}
    found = (Records(host, project).read(key) for project, key in keys.items())
    return sorted({record.file for record in found if record})


def project_started_from(host: Host, file: str) -> str | None:
    """The id that this file had when it last started a replica."""
    paths = sorted(_node_folder(host).glob("*/*.json"), key=os.path.getmtime, reverse=True)
    found = (path for path in paths if (record := read_record(path)) and record.file == file)
    return next((path.parent.name for path in found), None)


def read_record(path: Path) -> Record | None:
    """None where there is none, or it is damaged."""
    try:
        data = path.read_bytes()
        require_known_version(data, VERSION, path, "record of a replica")
        return msgspec.json.decode(data, type=Record)
    except (OSError, ValueError):
        return None


def _read_all(paths: Iterator[Path]) -> list[Record]:
    return sorted(filter(None, map(read_record, paths)), key=lambda record: record.key)


def _node_folder(host: Host) -> Path:
    """A home may be shared between nodes, and GPUYARD_STATE_DIR between users."""
    if moved := os.environ.get("GPUYARD_STATE_DIR"):
        state = Path(moved).absolute()
    elif "user" in (caller := as_caller()):
        state = Path(caller["env"].get("HOME", "/"), ".local/state/gpuyard")
    else:
        state = user_state_path("gpuyard")
    node = blake2b(os.fsencode(f"{host.name} {host.identity}"), digest_size=4).hexdigest()
    return state / f"replicas-{caller_uid()}-{node}"
