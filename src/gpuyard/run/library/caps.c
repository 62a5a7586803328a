/* What MPS lacks for a soft slice, and the start of a process's use of CUDA.
 *
 * - cuInit fails if the process has missed the MPS daemon, where CUDA would run it uncapped.
 * - The memory cap is given as the device's total, for jobs that size a pool from that.
 * - What a lender can take back from its borrowers counts as free.
 */
#include "caps.h"

#include <stdio.h>
#include <stdlib.h>

#include "agent.h"
#include "driver.h"
#include "gate.h"
#include "hooks.h"
#include "lending.h"
#include "tally.h"

enum { MPS_CONNECTION_FAILED = 805, ATTRIBUTE_MPS_ENABLED = 133 };

size_t cap_bytes(void) {
    size_t cap = 0; /* not by strtoul, for which a new glibc has another symbol */
    for (const char *digit = getenv("GPUYARD_MEMORY_BYTES"); digit && *digit; digit++)
        cap = 10 * cap + (size_t)(*digit - '0');
    return lowered_cap() ? lowered_cap() : cap;
}

bool is_cap_ours_alone(void) {
    const char *setting = getenv("GPUYARD_CAP_WITHOUT_MPS");
    return (setting && *setting) || lowered_cap();
}

static void lower_to_cap(size_t *bytes) {
    size_t cap = cap_bytes();
    if (cap && bytes && *bytes > cap) *bytes = cap;
}

EXPORTED int cuInit(unsigned flags) {
    int result = DRIVER(cuInit)(flags);
    if (result) return result;
    /* A driver that is too old to say is checked from outside, by the job's keeper. */
    if (cap_bytes() && !is_cap_ours_alone() && !device_attribute(ATTRIBUTE_MPS_ENABLED, 1)) {
        fputs("gpuyard: this process did not reach the MPS daemon, so its caps would not hold, "
              "and CUDA is refused.\nThe daemon has ended, or CUDA_MPS_PIPE_DIRECTORY was "
              "changed.\n",
              stderr);
        return MPS_CONNECTION_FAILED;
    }
    open_tally();
    start_agent();
    return result;
}

static size_t less(size_t bytes, size_t taken) { return taken < bytes ? bytes - taken : 0; }

static size_t least(size_t one, size_t other) { return one < other ? one : other; }

EXPORTED int cuMemGetInfo_v2(size_t *free_bytes, size_t *total_bytes) {
    size_t left, total;
    enter(); /* a parked job would be told of its neighbours' memory */
    int result = leave(DRIVER(cuMemGetInfo_v2)(&left, &total));
    if (result) return result;
    lower_to_cap(&total);
    if (is_cap_ours_alone())
        left = least(left, less(total, own_bytes() + others_bytes()));
    else
        left = less(least(left + lent_bytes(), total), others_bytes());
    if (free_bytes) *free_bytes = left;
    if (total_bytes) *total_bytes = total;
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
