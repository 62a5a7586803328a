/* MPS enforces a soft slice's caps. This does two things that it lacks.
 *
 * - cuInit fails if the process has missed the MPS daemon, where CUDA would run it uncapped.
 * - The memory cap is given as the device's total, for jobs that size a pool from that.
 */
#include <stdio.h>

#include "hooks.h"

enum { MPS_CONNECTION_FAILED = 805, ATTRIBUTE_MPS_ENABLED = 133 };
enum { FIRST_VERSION_WITH_SIZE_T = 3020 };

/* 0 for a job that is on no soft slice. */
static size_t cap_bytes(void) {
    size_t cap = 0;
    for (const char *digit = getenv("GPUYARD_MEMORY_BYTES"); digit && *digit; digit++)
        cap = 10 * cap + (size_t)(*digit - '0');
    return cap;
}

static void lower_to_cap(size_t *bytes) {
    size_t cap = cap_bytes();
    if (cap && bytes && *bytes > cap) *bytes = cap;
}

EXPORTED int cuInit(unsigned flags) {
    int (*init)(unsigned) = in_driver("cuInit");
    int (*attribute)(int *, int, int) = in_driver("cuDeviceGetAttribute");
    int result = init ? init(flags) : NOT_INITIALIZED, under_mps = 0;
    if (result || !cap_bytes()) return result;
    /* A driver that is too old to say is checked from outside, by the job's keeper. */
    if (attribute(&under_mps, ATTRIBUTE_MPS_ENABLED, 0) || under_mps) return result;
    fputs("gpuyard: this process did not reach the MPS daemon, so its caps would not hold, and "
          "CUDA is refused.\nThe daemon has ended, or CUDA_MPS_PIPE_DIRECTORY was changed.\n",
          stderr);
    return MPS_CONNECTION_FAILED;
}

EXPORTED int cuMemGetInfo_v2(size_t *free_bytes, size_t *total_bytes) {
    int (*ask)(size_t *, size_t *) = in_driver("cuMemGetInfo_v2");
    int result = ask ? ask(free_bytes, total_bytes) : NOT_INITIALIZED;
    if (!result) lower_to_cap(free_bytes), lower_to_cap(total_bytes);
    return result;
}

EXPORTED int cuDeviceTotalMem_v2(size_t *total_bytes, int device) {
    int (*ask)(size_t *, int) = in_driver("cuDeviceTotalMem_v2");
    int result = ask ? ask(total_bytes, device) : NOT_INITIALIZED;
    if (!result) lower_to_cap(total_bytes);
    return result;
}

const Hook cap_hooks[] = {
    {"cuInit", "cuInit", 0, cuInit},
    {"cuMemGetInfo_v2", "cuMemGetInfo", FIRST_VERSION_WITH_SIZE_T, cuMemGetInfo_v2},
    {"cuDeviceTotalMem_v2", "cuDeviceTotalMem", FIRST_VERSION_WITH_SIZE_T, cuDeviceTotalMem_v2},
    {0},
};
