"""Starting ranks on chosen nodes by each runner's own means, with its CPU binding turned off.

Those are `--map-by seq` for Open MPI, a host list for MPICH, `-machinefile` for Intel MPI, and
`--distribution=arbitrary` for Slurm.
"""

import os
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from gpuyard.host.host import real_host
from gpuyard.model.errors import BadInput
from gpuyard.mpi.launch.hostfile import JobHost

_PER_TASK_FLAG = re.compile(r"--gpus-per-task|--(gpu|tres)-bind(?![= ](gres/gpu:)?(verbose,)?none)")


class Runner(NamedTuple):
    """A launcher of the `kind` openmpi (4 or 5), hydra (MPICH and its kin), intel or slurm."""

    kind: str
    path: str

    def command(self, ranks: int, placement: Path | None) -> tuple[list[str], dict[str, str]]:
        """Its arguments and variables. `placement` holds `placement_text`."""
        argv = [self.path, "-n", str(ranks)]
        if self.kind == "openmpi":
            placed = ["--hostfile", str(placement), "--map-by", "seq"] if placement else []
            return [*argv, "--bind-to", "none", *placed], {}
        if self.kind == "hydra":
            return argv + (["-f", str(placement)] if placement else []), {}
        if self.kind == "intel":
            # Its -f takes a repeated host once, and in a Slurm job it follows Slurm's placement.
            env = {"I_MPI_PIN": "off"}
            if placement:
                argv += ["-machinefile", str(placement)]
                env["I_MPI_JOB_RESPECT_PROCESS_PLACEMENT"] = "off"
            return argv, env
        argv.append("--cpu-bind=none")
        if placement:
            return [*argv, "--distribution=arbitrary"], {"SLURM_HOSTFILE": str(placement)}
        return argv, {}

    def placement_text(self, host_of_rank: Sequence[JobHost]) -> str:
        """A line for each rank, in the runner's own words."""
        if self.kind in ("hydra", "intel"):
            lines = [self._hydra_line(host) for host in host_of_rank]
        else:
            lines = [host.name for host in host_of_rank]
        if self.kind == "openmpi":
            # After the ranks' lines: on one of those, Open MPI 4 takes an option for a CPU list.
            for host in dict.fromkeys(host_of_rank):
                options = {"username": host.user, "port": host.port}
                if words := [f"{key}={value}" for key, value in options.items() if value]:
                    lines.append(" ".join([host.name, *words]))
        return "".join(f"{line}\n" for line in lines)

    def _hydra_line(self, host: JobHost) -> str:
        if host.port:
            raise BadInput(
                f"the hostfile gives {host.name} a port, which {Path(self.path).name} cannot take. "
                "Set it in ~/.ssh/config."
            )
        name = f"{host.user}@{host.name}" if host.user else host.name
        return f"{name}:1 ifhn={host.interface}" if host.interface else f"{name}:1"

    def compiler(self) -> str:
        """The `mpicc` of this runner's MPI: `mpicc.mpich` beside `mpirun.mpich`."""
        path = Path(self.path)
        beside = path.with_name(re.sub(r"^(mpirun|mpiexec|orterun)(\.hydra)?", "mpicc", path.name))
        return str(beside) if beside != path and beside.exists() else "mpicc"


def find_runner(name: str) -> Runner:
    """The runner of this name or path."""
    path = shutil.which(name)
    if path is None:
        raise BadInput(
            f"--runner-bin {name!r} is not on the PATH. Load your MPI's module or give its path; "
            "its flags go in --runner-args."
        )
    path = os.path.abspath(path)
    if Path(path).name == "srun":
        return Runner("slurm", path)
    answer = real_host().run([path, "--version"])
    version = answer.stdout + answer.stderr
    if re.search("Open MPI|OpenRTE|Spectrum MPI", version):
        return Runner("openmpi", path)
    if "Intel(R) MPI" in version:
        return Runner("intel", path)
    if "HYDRA" in version:
        return Runner("hydra", path)
    raise BadInput(
        f"{name} is not srun, or the mpirun of Open MPI, MPICH or Intel MPI. Start the job with "
        "it yourself, with `gpuyard run --per-rank --` in front of the program."
    )


def per_task_gpu_warning(arguments: Sequence[str], environ: Mapping[str, str]) -> str | None:
    """The warning for a Slurm step that shows each task only its own GPU."""
    inherited = (
        f"--{name[6:].lower().replace('_', '-')}={environ[name]}"
        for name in ("SLURM_GPUS_PER_TASK", "SLURM_GPU_BIND", "SLURM_TRES_BIND")
        if name in environ
    )
    flags = " ".join([*inherited, *arguments])
    undone = re.search(r"-bind[= ](gres/gpu:)?(verbose,)?none|allow-task-sharing", flags)
    if undone or not _PER_TASK_FLAG.search(flags):
        return None
    return (
        "Slurm binds GPUs per task here, which hides each rank's peers: it breaks CUDA IPC, and "
        "no mapping can apply. Ask with --gpus-per-node, or add --gpu-bind=none (or, from Slurm "
        "23.11, --gres-flags=allow-task-sharing)"
    )
