"""What the capture library costs a call, and how it agrees with Open MPI's own monitoring.

    python benchmarks/capture.py [--keep DIR]

--keep writes the LAMMPS matrices there, for `benchmarks/mapper.py --lammps DIR`.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from jobs import JOBS

from gpuyard.mpi.capture.record import build_library


def cost(mpi, folder):
    compiler, program = shutil.which(f"mpicc.{mpi}"), folder / f"loop-{mpi}"
    subprocess.run([compiler, "-O2", JOBS / "send_loop.c", "-o", program], check=True)
    library = build_library(compiler, folder, None, (), lambda _: None)
    counting = [f"LD_PRELOAD={library}", f"GPUYARD_CAPTURE={folder}/0", "GPUYARD_CAPTURE_RANKS=1"]
    plain, captured = (
        map(
            float,
            subprocess.check_output([f"mpirun.{mpi}", "-n", "1", "env", *env, program]).split(),
        )
        for env in ([], counting)
    )
    for comm, without, under in zip(("world", "split"), plain, captured, strict=True):
        print(
            f"{mpi:8} {comm} communicator: {without:4.0f} ns plain, {under:4.0f} ns captured, "
            f"{under - without:+4.0f} ns a call ({under / without:.2f} ×)"
        )


def lammps(ranks, folder, keep):
    seen = folder / f"seen-{ranks}"
    monitoring = {"enable": "2", "enable_output": "3", "filename": str(seen)}
    env = os.environ | {f"OMPI_MCA_pml_monitoring_{k}": v for k, v in monitoring.items()}
    argv = [sys.executable, "-m", "gpuyard", "--sim", "dgx-1", "tune", "--json"]
    argv += ["--runner-bin", "mpirun.openmpi", "--num-procs", str(ranks), "--cache-dir", folder]
    argv += ["--save-traffic", (keep or folder) / f"lammps-{ranks}.txt"]
    argv += ["--", "lmp", "-in", JOBS / "melt.lammps", "-var", "side", "20", "-log", "none"]
    result = json.loads(subprocess.run(argv, env=env, capture_output=True, check=True).stdout)
    ours = result["captured"]["kinds"]["point_to_point"]["host_bytes"]
    files = folder.glob(f"{seen.name}.*")
    rows = [line.split() for path in files for line in path.read_text().splitlines()]
    theirs = sum(int(row[3]) for row in rows if row[:1] == ["E"] and row[1] != row[2])
    print(
        f"LAMMPS, {ranks:2} ranks: {ours:,} bytes, Open MPI {theirs:,} ({ours / theirs - 1:+.4%})"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path)
    keep = parser.parse_args().keep
    with tempfile.TemporaryDirectory() as scratch:
        for mpi in ("openmpi", "mpich"):
            cost(mpi, Path(scratch))
        for ranks in (8, 16, 32):
            lammps(ranks, Path(scratch), keep)


if __name__ == "__main__":
    main()
