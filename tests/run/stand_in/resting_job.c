/* Counts, rests until its memory has left the device, counts again, and prints the count. */
#include <stdio.h>
#include <unistd.h>

int cuInit(int), cuDevicePrimaryCtxRetain(void **, int), cuCtxSetCurrent(void *);
int cuMemAlloc_v2(void **, size_t), cuMemcpyDtoH_v2(void *, void *, size_t);
int cuLaunchKernel(void *, int pages, int, int, int, int, int, int, void *, void *, void *);
long stand_in_device_bytes(void);

int main(void) {
    void *context, *block;
    unsigned count;
    if (cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context)) return 1;
    if (cuMemAlloc_v2(&block, 8 << 20)) return 1;
    cuLaunchKernel(block, 1, 0, 0, 0, 0, 0, 0, NULL, NULL, NULL);
    for (int tenths = 0; stand_in_device_bytes(); tenths++, usleep(100000))
        if (tenths == 600) return 2;
    sleep(1);
    cuLaunchKernel(block, 1, 0, 0, 0, 0, 0, 0, NULL, NULL, NULL);
    cuMemcpyDtoH_v2(&count, block, sizeof count);
    printf("%u\n", count);
}
