"""Run the benchmarks: ./dev bench [NAME...]. Those that need a GPU are passed over without one."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ANYWHERE = (
    "startup",
    "planner",
    "fit",
    "replicas",
    "mapper",
    "tune_command",
    "capture",
    "long_report",
    "fleet",
    "history",
    "soak",
    "queueing",
    "long_batch",
)
ON_A_GPU = (
    "sweeps",
    "lines",
    "parking",
    "swapping",
    "lending",
    "measuring",
    "soft_slices",
    "trials",
    "prediction",
    "serving",
    "serving_guide",
    "sources",
    "exporter",
)

os.environ["GPUYARD_READ_ONLY"] = "1"
os.environ |= dict.fromkeys(("OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM"), "1")
failed = []
for name in sys.argv[1:] or (*ANYWHERE, *ON_A_GPU):
    if name not in (*ANYWHERE, *ON_A_GPU):
        sys.exit(f"No benchmark {name}. There are: {', '.join((*ANYWHERE, *ON_A_GPU))}.")
    print(f"\n== {name}", flush=True)
    if name in ON_A_GPU and not shutil.which("nvidia-smi"):
        print("not run, since there is no GPU")
        continue
    script = Path(__file__).with_name(f"{name}.py")
    if subprocess.run([sys.executable, script], check=False).returncode:
        failed.append(name)
sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)
