"""Which workloads file a replica is of."""

import os
from hashlib import blake2b
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from gpuyard.fitting.workloads import MAX_NAME
from gpuyard.formats.document import Document
from gpuyard.host.files import read_text
from gpuyard.model.lease import Holder


class _Named(Struct):
    name: str | None = None


class Project(NamedTuple):
    """A file is known by its `name`, or else by its place. Its replicas' leases carry its `id`.

    `unnamed_id` is the one that it had before it was given a name.
    """

    id: str
    unnamed_id: str
    name: str | None
    file: str

    def started(self, holder: Holder, uid: int) -> bool:
        """Whether `holder` is one of this user's replicas of it."""
        return holder.uid == uid and holder.project in (self.id, self.unnamed_id)

    def counts(self, holder: Holder) -> bool:
        """A job that has only been given a replica's name counts for every file."""
        return holder.project in (self.id, self.unnamed_id, None)


def read_document(file: str | Path) -> Document:
    """A workloads file, parsed. `-` is standard input."""
    return Document(read_text(file), "standard input" if file == "-" else str(file))


def project_of(file: str | Path, document: Document | None) -> Project:
    """Of a file whose workloads may have faults; with no `document`, of one that cannot be read."""
    data = document.data if document and isinstance(document.data, dict) else {}
    name = document.convert(_Named).name if document and data else None
    if document and name is not None and not (0 < len(name.strip()) <= MAX_NAME):
        raise document.error(f"the file's name has 1 to {MAX_NAME} characters.", "name")
    path = Path(file).absolute()
    place = os.path.join(os.path.realpath(path.parent), path.name)
    file_name = place
    if file == "-" or place.startswith(("/proc/", "/dev/fd/", "/dev/stdin")):  # a pipe has no place
        entries = data.get("workloads") if isinstance(data.get("workloads"), list) else ()
        names = sorted(str(entry.get("name")) for entry in entries or () if isinstance(entry, dict))
        place = f"{Path.cwd()} {names}"
    unnamed = _digest(f"place {place}")
    return Project(_digest(f"name {name.strip()}") if name else unnamed, unnamed, name, file_name)


def _digest(text: str) -> str:
    return blake2b(text.encode(errors="surrogatepass"), digest_size=6).hexdigest()
