"""A stand-in for libcuda whose launches do nothing. Its `_ptsz` twins answer as if not ready."""

import subprocess

SOURCE = """
#include <stdlib.h>
#include <string.h>
int cuInit(unsigned flags) { return 0; }
int cuDeviceGetAttribute(int *value, int which, int device) { *value = !!getenv("MPS"); return 0; }
int cuMemGetInfo_v2(size_t *left, size_t *total) { *left = 700, *total = 9000; return 0; }
int cuLaunchKernel() { return 0; }
int cuLaunchKernel_ptsz() { return 600; }
int cuLaunchKernelEx() { return 0; }
int cuGraphLaunch() { return 0; }
int cuGetProcAddress_v2(const char *name, void **found, int version, long flags, void *status) {
    *found = strcmp(name, "cuInit") ? (void *)cuMemGetInfo_v2 : (void *)cuInit;
    return 0;
}
"""


def build(cc, folder, source, output, *flags):
    argv = [cc, "-xc", "-", "-xnone", "-o", output, *flags, "-ldl"]
    subprocess.run(argv, input=source, text=True, cwd=folder, check=True)


def build_driver(cc, folder):
    flags = ("-shared", "-fPIC", "-Wl,-Bsymbolic,-soname,libcuda.so.1")
    build(cc, folder, SOURCE, "libcuda.so.1", *flags)
