"""A job that the real tracer and the real py-spy follow, on a stand-in for CUDA and CUPTI."""

import subprocess
from pathlib import Path

from gpuyard.host.cupti_library import find_cupti

HERE = Path(__file__).parent
JOB = HERE / "train.py"
# All that CUPTI's headers need of CUDA's.
_CUDA_H = """
#pragma once
#include <stddef.h>
typedef void *CUcontext, *CUstream, *CUgraph, *CUgraphNode, *CUgraphExec, *CUaccessPolicyWindow;
typedef int CUdevice, CUresult, CUsharedconfig, CUgraphNodeType, CUdevice_attribute;
typedef int CUstreamAttrID, CUstreamAttrValue;
typedef struct { char bytes[16]; } CUuuid;
enum { CUDA_ERROR_INVALID_DEVICE = 101 };
"""


def build_driver(cc, folder):
    (folder / "cuda.h").write_text(_CUDA_H)
    (folder / "builtin_types.h").touch()
    headers = find_cupti(13).parents[1] / "include"
    flags = ("-shared", "-fPIC", "-pthread", "-Wl,-Bsymbolic,-soname,libcuda.so.1", "-ldl")
    argv = [cc, HERE / "cupti.c", f"-I{folder}", f"-I{headers}", "-o", folder / "libcupti.so.13"]
    subprocess.run([*argv, *flags], check=True)
    (folder / "libcuda.so.1").symlink_to("libcupti.so.13")


def line_of(marker):
    lines = JOB.read_text().splitlines()
    return next(n for n, line in enumerate(lines, 1) if line.endswith(f"# {marker}"))
