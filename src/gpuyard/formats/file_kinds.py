"""The files that gpuyard writes where a user says, and how to know one of each kind."""

import re
from typing import NamedTuple


class FileKind(NamedTuple):
    """`opening` matches from the start of such a file, as any release has written it."""

    name: str
    opening: str

    def describes(self, text: str) -> bool:
        """Whether a file that starts with `text` is of this kind."""
        return bool(re.match(self.opening, text))


# A file of a history has the same first line, with the subject `node`.
RECORDING = FileKind("a recording", r'\{(?!.*"subject": ?"node").*"type": ?"gpuyard-recording"')
PAGE = FileKind("a page of gpuyard's", r"<!doctype html>\n(?:.*\n){0,9}<title>gpuyard: ")
USAGE_TABLE = FileKind("a table of `report --csv`", r'"name","gpu_hours",')
SNAPSHOT = FileKind("a snapshot", r"# A snapshot of ")
CHECKPOINT = FileKind("a checkpoint", r'\{\s*"Version": ?"v\d+",\s*"MigState"')
MAPPING = FileKind("a mapping", r'\{\s*"version": ?\d+,\s*"mapping"')
TRAFFIC = FileKind("a traffic file of `tune`", r"src dst bytes\n")

# People write these two by hand as well, so one that has anything of theirs is of another kind.
RIGHT_SIZED = FileKind(
    "an unedited file of `report --workloads`",
    r"version: v1\nworkloads:\n(?:- \{name: .*, profile: \S+, replicas: \d+\}\n)+\Z",
)
STANDARD_CONFIGS = FileKind(
    "a file of only the standard configs",
    r"# .*\nversion: v1\nmig-configs:\n  all-disabled:\n(?:  (?:all-|- |  ).*\n)+\Z"
    r'|\{\n  "version": "v1",\n  "mig-configs": \{\n(?:    (?:"all-|\]|  ).*\n)+  \}\n\}\n\Z',
)
