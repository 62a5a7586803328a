/* Works in several threads until its input ends, and checks every word that it has counted up.
 *
 * The threads allocate and free in both of CUDA's ways, capture a stream, and fork.
 */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "driver.h"

int cuLaunchKernel(Address, unsigned pages, unsigned delay_us, int, int, int, int, int, void *,
                   void *, void *);
int cuMemcpyDtoH_v2(void *, Address, size_t), cuStreamBeginCapture_v2(void *, int);
long stand_in_device_bytes(void), stand_in_host_bytes(void), stand_in_kernels_on_host(void);

enum { BYTES = 2 << 20, PAGES = BYTES / 4096, THREADS = 4 };
static Context context;
static _Atomic int ends;

#define REQUIRE(truth) ((truth) ? (void)0 : (fputs(#truth " failed\n", stderr), _exit(9)))

static void count_up(Address block, unsigned *count) {
    for (int i = 0; i < 5; i++, ++*count)
        REQUIRE(!cuLaunchKernel(block, PAGES, 50, 0, 0, 0, 0, 0, NULL, NULL, NULL));
}

static void check(Address block, unsigned count) {
    unsigned word;
    for (Address at = block; at < block + BYTES; at += BYTES / 4)
        REQUIRE(!cuMemcpyDtoH_v2(&word, at, sizeof word) && word == count);
}

static void with_a_handle(void) {
    Address first, second;
    Handle handle, again;
    unsigned count = 0;
    Access access = {{ON_DEVICE, 0}, READ_WRITE};
    REQUIRE(!cuMemCreate(&handle, BYTES, &(Properties){PINNED, 0, {ON_DEVICE, 0}}, 0));
    REQUIRE(!cuMemAddressReserve(&first, 2 * BYTES, 0, 0, 0));
    REQUIRE(!cuMemMap(first, BYTES, 0, handle, 0) && !cuMemSetAccess(first, BYTES, &access, 1));
    count_up(first, &count);
    check(first, count);
    REQUIRE(!cuMemUnmap(first, BYTES));
    usleep(2000); /* its data must survive a parking with no address */
    REQUIRE(!cuMemMap(first, BYTES, 0, handle, 0));
    REQUIRE(!cuMemMap(second = first + BYTES, BYTES, 0, handle, 0));
    REQUIRE(!cuMemSetAccess(first, 2 * BYTES, &access, 1) && !cuMemRelease(handle));
    count_up(second, &count);
    check(first, count);
    REQUIRE(!cuMemRetainAllocationHandle(&again, (void *)(second + 8)) && again == handle);
    REQUIRE(!cuMemRelease(again) && !cuMemUnmap(first, 2 * BYTES));
    REQUIRE(!cuMemAddressFree(first, 2 * BYTES));
}

static void with_an_allocation(size_t bytes) {
    Address block;
    unsigned count = 0;
    REQUIRE(!cuMemAlloc_v2(&block, bytes));
    if (bytes == BYTES) count_up(block, &count); /* the free must wait for these */
    REQUIRE(!cuMemFree_v2(block));
}

static void with_a_capture(void) {
    REQUIRE(!cuStreamBeginCapture_v2(NULL, 0));
    usleep(1000);
    REQUIRE(!cuStreamEndCapture(NULL, NULL));
    usleep(5000);
}

static void with_a_fork(void) {
    int status;
    if (!fork()) _exit(cuLaunchKernel(0, 0, 0, 0, 0, 0, 0, 0, NULL, NULL, NULL));
    REQUIRE(wait(&status) > 0 && WEXITSTATUS(status) == NOT_INITIALIZED);
}

static void *work(void *number) {
    Address own;
    unsigned count = 0;
    cuCtxSetCurrent(context);
    REQUIRE(!cuMemAlloc_v2(&own, BYTES));
    while (!ends) {
        count_up(own, &count);
        with_a_handle();
        with_an_allocation(BYTES);
        with_an_allocation(4096);
        if (number == (void *)0) with_a_capture();
        if (number == (void *)1) with_a_fork();
        check(own, count);
    }
    REQUIRE(!cuMemFree_v2(own));
    return NULL;
}

int main(void) {
    pthread_t threads[THREADS];
    REQUIRE(!cuInit(0) && !cuDevicePrimaryCtxRetain(&context, 0));
    for (long i = 0; i < THREADS; i++) pthread_create(&threads[i], NULL, work, (void *)i);
    while (getchar() != EOF) continue;
    ends = 1;
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
    cuCtxSetCurrent(context);
    with_an_allocation(BYTES);
    printf("%ld %ld %ld\n", stand_in_device_bytes(), stand_in_host_bytes(),
           stand_in_kernels_on_host());
}
