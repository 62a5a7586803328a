"""The preloaded library, against a stand-in for libcuda that is found in each of the three ways."""

import os
import subprocess
import time

import pytest

from gpuyard.profile.trials.launches import counting_launches
from gpuyard.run.preload import cap_library
from tests.stand_in_cuda import build, build_driver

PROGRAM = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
int cuInit(unsigned), cuMemGetInfo_v2(size_t *, size_t *), next_is_after_the_caller(void);
int main(void) {
    void *cuda = dlopen("libcuda.so.1", RTLD_NOW);
    int (*find)(const char *, void **, int, long, void *) = dlsym(cuda, "cuGetProcAddress_v2");
    int (*ask[])(size_t *, size_t *) = {cuMemGetInfo_v2, dlsym(cuda, "cuMemGetInfo_v2"), 0};
    int (*init[])(unsigned) = {cuInit, dlsym(cuda, "cuInit"), 0};
    find("cuMemGetInfo", (void **)&ask[2], 13000, 0, 0);
    find("cuInit", (void **)&init[2], 13000, 0, 0);
    for (size_t way = 0, left, total; way < 3; way++)
        ask[way](&left, &total), printf("%d %zu %zu\\n", init[way](0), left, total);
    return !next_is_after_the_caller();
}
"""
INTERPOSER = """
#define _GNU_SOURCE
#include <dlfcn.h>
int next_is_after_the_caller(void) { return !dlsym(RTLD_NEXT, "next_is_after_the_caller"); }
"""
LAUNCHER = """
#include <dlfcn.h>
typedef int Launch(void *, int, int, int, int, int, int, int, void *, void *, void *);
Launch cuLaunchKernel;
int cuInit(unsigned), cuGraphLaunch(void *, void *);
int cuLaunchKernelEx(void *, void *, void *, void *);
int main(void) {
    void *cuda = dlopen("libcuda.so.1", RTLD_NOW);
    int (*find)(const char *, Launch **, int, long, void *) = dlsym(cuda, "cuGetProcAddress_v2");
    Launch *ways[] = {cuLaunchKernel, dlsym(cuda, "cuLaunchKernel"), 0, 0, 0};
    find("cuLaunchKernel", &ways[2], 13000, 0, 0);
    find("cuLaunchKernel", &ways[3], 13000, 2, 0);
    ways[4] = dlsym(cuda, "cuLaunchKernel_ptsz");
    for (int way = 0; way < 5; way++)
        if (ways[way](0, 8, 1, 1, 32, 1, 1, 0, 0, 0, 0) != (way < 3 ? 0 : 600)) return 1;
    ways[0](0, 9, 1, 1, 32, 1, 1, 0, 0, 0, 0), ways[0](0, 9, 1, 1, 32, 1, 1, 0, 0, 0, 0);
    int config[] = {8, 1, 1, 32, 1, 1, 0};
    return cuLaunchKernelEx(config, 0, 0, 0) | cuGraphLaunch(0, 0) | cuInit(0);
}
"""


@pytest.mark.parametrize(("under_mps", "result"), [(True, 0), (False, 805)])
def test_the_cap_is_the_total_and_cuda_is_refused_without_mps(need, tmp_path, under_mps, result):
    build_driver(cc := need("cc"), tmp_path)
    build(cc, tmp_path, INTERPOSER, "libnext.so", "-shared", "-fPIC")
    build(cc, tmp_path, PROGRAM, "job", "libcuda.so.1", "-L.", "-lnext")
    env = {"LD_LIBRARY_PATH": str(tmp_path), "GPUYARD_MEMORY_BYTES": "1000"}
    env |= {"LD_PRELOAD": str(cap_library(pytest.fail))} | ({"MPS": "1"} if under_mps else {})
    done = subprocess.run([tmp_path / "job"], env=os.environ | env, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, f"{result} 700 1000\n" * 3)
    assert ("did not reach the MPS daemon" in done.stderr) != under_mps


def test_launches_are_counted_by_shape_however_they_are_found_and_across_processes(need, tmp_path):
    build_driver(cc := need("cc"), tmp_path)
    build(cc, tmp_path, LAUNCHER, "job", "libcuda.so.1")
    env = {"LD_LIBRARY_PATH": str(tmp_path), "LD_PRELOAD": str(cap_library(pytest.fail))}
    with counting_launches() as counter:
        began = time.time()
        for pause_s in (1, 0):
            subprocess.run([tmp_path / "job"], env=os.environ | env | counter.env, check=True)
            counter.sample()
            time.sleep(pause_s)
        graphs, *kernels = sorted(counter.rates(began, time.time()).values())
        assert [rate / graphs for rate in kernels] == pytest.approx([2, 4], rel=0.05)
        assert counter.rates(began, began + 100) == {}  # a shape of tuning passes like that
