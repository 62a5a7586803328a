"""`srun -n4 gpuyard profile -o FILE`: a file for each rank, and finding them again."""

import glob
import os
import re
from collections.abc import Mapping
from pathlib import Path

from gpuyard.model.errors import BadInput
from gpuyard.model.tell import Tell

# Rank and size. Launchers nest, so the likeliest inner one comes first.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)
_MARK = re.compile(r"\.rank([0-9]{1,6})of([0-9]{1,6})(?=\.[^.]*$|$)")


def rank_path(path: Path, environ: Mapping[str, str]) -> Path:
    """`run.rank2of4.jsonl` for `run.jsonl`, under a launcher. A name with the rank in it stays."""
    for variables in _LAUNCHERS:
        values = [environ.get(variable, "") for variable in variables]
        if all(re.fullmatch("[0-9]{1,6}", value) for value in values):
            rank, size = map(int, values)
            if size > 1 and not _names_rank(path, rank) and (path.is_file() or not path.exists()):
                return path.with_name(f"{path.stem}.rank{rank}of{size}{path.suffix}")
            break
    return path


def own_file(path: Path, tell: Tell) -> Path:
    """Where this process records."""
    own = rank_path(path, os.environ)
    if (mark := _MARK.search(own.name)) and own != path and mark[1] == "0":
        tell(f"Each rank records to its own file. `gpuyard report {path}` merges them.")
    return own


def files_of_job(paths: tuple[str, ...]) -> tuple[dict[int, Path], int] | None:
    """By rank, the files of one job, and its number of ranks; or None if `paths` are not such."""
    if len(paths) == 1:
        return _beside(Path(paths[0])) if paths[0] != "-" else None
    marks = [_MARK.search(Path(path).name) for path in paths]
    ranks = {int(mark[1]): Path(path) for mark, path in zip(marks, paths, strict=True) if mark}
    jobs = {(_MARK.sub("", mark.string), int(mark[2])) for mark in marks if mark}
    if len(ranks) == len(paths) and len(jobs) == 1:
        return ranks, jobs.pop()[1]
    if len(paths) == 2:  # to be compared
        return None
    if jobs:
        raise BadInput("these are the files of several jobs. Name one job's, or the FILE of -o.")
    in_order = sorted(paths, key=lambda path: (len(path), path))  # so that 2 comes before 10
    return dict(enumerate(map(Path, in_order))), len(paths)


def _beside(path: Path) -> tuple[dict[int, Path], int] | None:
    """The rank files of the latest job that was given `-o path`."""
    pattern = f"{glob.escape(path.stem)}.rank*of*{glob.escape(path.suffix)}"
    marks = {file: mark for file in path.parent.glob(pattern) if (mark := _MARK.search(file.name))}
    if not marks:
        return None
    newest = max(marks, key=os.path.getmtime)
    size = int(marks[newest][2])
    files = {int(mark[1]): file for file, mark in marks.items() if int(mark[2]) == size}
    if path.exists():
        if own := [rank for rank in range(size) if rank not in files and _names_rank(path, rank)]:
            files[own[0]] = path
        elif os.path.getmtime(path) > os.path.getmtime(newest):
            return None
    return files, size


def _names_rank(path: Path, rank: int) -> bool:
    return bool(re.search(rf"(?:^|[._-])(?:rank)?0*{rank}(?:$|[._-])", path.name))
