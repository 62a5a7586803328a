/* What MPS lacks for a soft slice, and the start of a process's use of CUDA.
 *
 * - cuInit fails if the process has missed the MPS daemon, where CUDA would run it uncapped.
 * - The memory cap is given as the device's total, for jobs that size a pool from that.
 */
#include "caps.h"

#include <stdio.h>
#include <stdlib.h>

#include "agent.h"
#include "driver.h"
#include "gate.h"
#include "hooks.h"

enum { MPS_CONNECTION_FAILED = 805, ATTRIBUTE_MPS_ENABLED = 133 };

size_t cap_bytes(void) {
    size_t cap = 0; /* not by strtoul, for which a new glibc has another symbol */
    for (const char *digit = getenv("GPUYARD_MEMORY_BYTES"); digit && *digit; digit++)
        cap = 10 * cap + (size_t)(*digit - '0');
    return cap;
}

static void lower_to_cap(size_t *bytes) {
    size_t cap = cap_bytes();
    if (cap && bytes && *bytes > cap) *bytes = cap;
}

EXPORTED int cuInit(unsigned flags) {
    int result = DRIVER(cuInit)(flags);
    if (result) return result;
    /* A driver that is too old to say is checked from outside, by the job's keeper. */
    if (cap_bytes() && !device_attribute(ATTRIBUTE_MPS_ENABLED, 1)) {
        fputs("gpuyard: this process did not reach the MPS daemon, so its caps would not hold, "
              "and CUDA is refused.\nThe daemon has ended, or CUDA_MPS_PIPE_DIRECTORY was "
              "changed.\n",
              stderr);
        return MPS_CONNECTION_FAILED;
    }
    start_agent();
    return result;
}

EXPORTED int cuMemGetInfo_v2(size_t *free_bytes, size_t *total_bytes) {
    enter(); /* a parked job would be told of its neighbours' memory */
    int result = leave(DRIVER(cuMemGetInfo_v2)(free_bytes, total_bytes));
    if (result) return result;
    lower_to_cap(free_bytes);
    lower_to_cap(total_bytes);
    size_t others = others_bytes();
    if (free_bytes) *free_bytes -= others < *free_bytes ? others : *free_bytes;
    return result;
}

EXPORTED int cuDeviceTotalMem_v2(size_t *total_bytes, int device) {
    int result = DRIVER(cuDeviceTotalMem_v2)(total_bytes, device);
    if (!result) lower_to_cap(total_bytes);
    return result;
}

const Hook cap_hooks[] = {
    HOOK(cuInit, , 0),
    HOOK(cuMemGetInfo, _v2, 3020),
    HOOK(cuDeviceTotalMem, _v2, 3020),
    {0},
};
