/* Makes the first call of each kind in two threads at once, so that both look the driver's up. */
#include <pthread.h>
#include <sched.h>

#include "driver.h"

int cuLaunchKernel(Address, unsigned, unsigned, int, int, int, int, int, void *, void *, void *);
int cuMemcpyDtoH_v2(void *, Address, size_t);

static Context context;
static Address block;
static _Atomic int arrivals, failures;

static void meet(int round) {
    for (arrivals++; arrivals < 2 * round;) sched_yield();
}

static void *call(void *unused) {
    unsigned word;
    cuCtxSetCurrent(context);
    meet(1);
    failures += cuMemcpyDtoH_v2(&word, block, sizeof word) != 0;
    meet(2);
    failures += cuLaunchKernel(block, 0, 0, 0, 0, 0, 0, 0, NULL, NULL, NULL) != 0;
    return unused;
}

int main(void) {
    pthread_t other;
    if (cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context)) return 1;
    if (cuMemAlloc_v2(&block, 4096) || pthread_create(&other, NULL, call, NULL)) return 1;
    call(NULL);
    pthread_join(other, NULL);
    return failures;
}
