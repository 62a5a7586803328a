/* A stand-in for libcuda that moves real bytes.
 *
 * A handle is a memory file, mapped with mmap, so an address that is not mapped faults. Work runs
 * later, on a thread of its own. Handles are given out again as soon as they are free.
 *
 * While a file named by STAND_IN_FULL exists, the device has no free memory. STAND_IN_COPY_US slows
 * each copy, and STAND_IN_INTEGRATED makes the GPU share the system's memory.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

typedef unsigned long long Address, Handle;
typedef struct { int type, handle_types, location, id; } Properties;
typedef struct { int location, id, flags; } Access;
typedef struct { int file, on_host, references; size_t bytes; } Memory;
typedef struct { Address address; size_t bytes; Memory *memory; } Mapping;
typedef struct { uint64_t after; double ms; } Event;
/* Without `from` it adds 1. With an event it notes the time. */
typedef struct { Address to, from; size_t bytes; unsigned delay_us; Event *event; } Work;

enum { MOST = 4096, CONTEXT_BYTES = 16 << 20 };
static Memory memories[MOST];
static Mapping mappings[MOST];
static Work queue[MOST];
static uint64_t given, done;
static long device_bytes, host_bytes, kernels_on_host, us_in_flight, most_us_in_flight;
static int capturing, capture_broken, retained, owner;
static __thread void *current;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;

static int locked(void) { return pthread_mutex_lock(&lock); }
static long unlocked(long result) { return pthread_mutex_unlock(&lock), result; }
static long setting(const char *name) { return getenv(name) ? atol(getenv(name)) : 0; }

long stand_in_device_bytes(void) { return locked(), unlocked(device_bytes); }
long stand_in_host_bytes(void) { return locked(), unlocked(host_bytes); }
long stand_in_kernels_on_host(void) { return locked(), unlocked(kernels_on_host); }
long stand_in_most_us_in_flight(void) {
    locked();
    long most = most_us_in_flight;
    return most_us_in_flight = 0, unlocked(most);
}

static Mapping *mapping_at(Address address) {
    for (Mapping *one = mappings; one < mappings + MOST; one++)
        if (one->memory && address - one->address < one->bytes) return one;
    return NULL;
}

static void *gpu(void *unused) {
    for (locked();; pthread_cond_broadcast(&changed)) {
        while (done == given) pthread_cond_wait(&changed, &lock);
        Work work = queue[done % MOST];
        unlocked(0);
        if (work.delay_us) usleep(work.delay_us);
        if (work.from) memmove((void *)work.to, (void *)work.from, work.bytes);
        for (size_t at = 0; !work.from && at < work.bytes; at += 4096)
            ++*(unsigned *)(work.to + at);
        locked();
        Mapping *mapping = mapping_at(work.to);
        kernels_on_host += !work.from && mapping && mapping->memory->on_host;
        us_in_flight -= work.delay_us;
        struct timespec now;
        clock_gettime(CLOCK_MONOTONIC, &now);
        if (work.event) work.event->ms = 1e3 * now.tv_sec + now.tv_nsec / 1e6;
        done++;
    }
    return unused;
}

static int give(Work work) {
    if (owner != getpid()) return 3;
    locked();
    while (given - done == MOST) pthread_cond_wait(&changed, &lock);
    queue[given++ % MOST] = work;
    if (work.event) work.event->after = given;
    if ((us_in_flight += work.delay_us) > most_us_in_flight) most_us_in_flight = us_in_flight;
    pthread_cond_broadcast(&changed);
    return unlocked(0);
}

int cuStreamSynchronize(void *stream) {
    locked();
    for (uint64_t awaited = given; done < awaited;) pthread_cond_wait(&changed, &lock);
    return unlocked(0);
}

static int breaks_capture(void) { return locked(), unlocked(capture_broken |= capturing); }

int cuInit(unsigned flags) {
    pthread_t thread;
    if (!owner) owner = getpid(), pthread_create(&thread, NULL, gpu, NULL), pthread_detach(thread);
    return owner == getpid() ? 0 : 3;
}

int cuDeviceGetCount(int *count) { return *count = 1, 0; }

int cuDeviceGetAttribute(int *value, int which, int device) {
    return *value = which == 18 ? setting("STAND_IN_INTEGRATED") : which != 134, 0;
}

int cuMemGetInfo_v2(size_t *left, size_t *total) {
    size_t cap = setting("GPUYARD_MEMORY_BYTES");
    *total = 1ul << 34;
    return *left = (cap ? cap : *total) - CONTEXT_BYTES - stand_in_device_bytes(), 0;
}

int cuDevicePrimaryCtxRetain(void **context, int device) {
    return *context = &retained, !++retained;
}

int cuDevicePrimaryCtxRelease_v2(int device) { return !retained--; }
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *on) { return *on = retained, 0; }
int cuDevicePrimaryCtxReset_v2(int device) { return capturing = 0, cuStreamSynchronize(NULL); }
int cuCtxSetCurrent(void *context) { return current = context, 0; }
int cuCtxGetCurrent(void **context) { return *context = current, 0; }
int cuCtxSynchronize(void) { return breaks_capture() ? 900 : cuStreamSynchronize(NULL); }
int cuStreamCreate(void **stream, unsigned flags) { return *stream = queue, 0; }

int cuEventCreate(Event **event, unsigned flags) {
    static Event events[MOST];
    static _Atomic int count;
    return *event = &events[count++], 0;
}

int cuCtxRecordEvent(void *context, Event *event) {
    return breaks_capture() ? 900 : (locked(), event->after = given, unlocked(0));
}

int cuEventRecord(Event *event, void *stream) {
    return breaks_capture() ? 900 : give((Work){.event = event});
}

int cuEventQuery(Event *event) { return locked(), unlocked(done < event->after ? 600 : 0); }

int cuEventElapsedTime(float *ms, Event *from, Event *to) {
    return locked(), *ms = to->ms - from->ms, unlocked(0);
}

int cuStreamBeginCapture_v2(void *stream, int mode) { return locked(), capturing++, unlocked(0); }

int cuStreamEndCapture(void *stream, void *graph) {
    return locked(), capturing--, unlocked(capture_broken ? 901 : 0);
}

/* The kernel is an address. It adds 1 to the first word of `pages` pages, after `delay_us`. */
int cuLaunchKernel(Address kernel, unsigned pages, unsigned delay_us) {
    return give((Work){kernel, 0, 4096ul * pages, delay_us});
}

int cuMemcpyAsync(Address to, Address from, size_t bytes, void *stream) {
    return give((Work){to, from, bytes, setting("STAND_IN_COPY_US")});
}

int cuMemcpyDtoH_v2(void *to, Address from, size_t bytes) {
    return cuStreamSynchronize(NULL), memcpy(to, (void *)from, bytes), 0;
}

int cuMemcpyHtoD_v2(Address to, const void *from, size_t bytes) {
    return cuStreamSynchronize(NULL), memcpy((void *)to, from, bytes), 0;
}

int cuMemCreate(Memory **handle, size_t bytes, const Properties *properties) {
    int on_host = properties->location != 1;
    if (owner != getpid()) return 3;
    if (!on_host && getenv("STAND_IN_FULL") && !access(getenv("STAND_IN_FULL"), F_OK)) return 2;
    locked();
    for (*handle = memories; (*handle)->references;) ++*handle;
    **handle = (Memory){memfd_create("stand-in", MFD_CLOEXEC), on_host, 1, bytes};
    *(on_host ? &host_bytes : &device_bytes) += bytes;
    return unlocked(ftruncate((*handle)->file, bytes));
}

static void let_go(Memory *memory) {
    if (memory < memories || memory >= memories + MOST || memory->references < 1) abort();
    if (--memory->references) return;
    close(memory->file);
    *(memory->on_host ? &host_bytes : &device_bytes) -= memory->bytes;
}

int cuMemRelease(Memory *memory) { return locked(), let_go(memory), unlocked(0); }
int cuMemExportToShareableHandle(int *file, Memory *memory) { return *file = memory->file, 0; }

static void *nothing_at(Address address, size_t bytes) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (address ? MAP_FIXED : 0);
    return mmap((void *)address, bytes, PROT_NONE, flags, -1, 0);
}

int cuMemAddressReserve(void **address, size_t bytes) { return *address = nothing_at(0, bytes), 0; }
int cuMemAddressFree(void *address, size_t bytes) { return munmap(address, bytes); }

int cuMemMap(Address address, size_t bytes, size_t offset, Memory *memory) {
    locked();
    if (mapping_at(address) || !memory->references || bytes != memory->bytes) return unlocked(1);
    Mapping *mapping = mappings;
    while (mapping->memory) mapping++;
    *mapping = (Mapping){address, bytes, memory};
    memory->references++;
    mmap((void *)address, bytes, PROT_NONE, MAP_SHARED | MAP_FIXED, memory->file, 0);
    return unlocked(0);
}

int cuMemSetAccess(void *address, size_t bytes, const Access *access, size_t count) {
    return mprotect(address, bytes, access->flags); /* CUDA's flags are those of mmap */
}

int cuMemUnmap(Address address, size_t bytes) {
    locked();
    for (Address at = address; at < address + bytes;) {
        Mapping *mapping = mapping_at(at);
        if (!mapping) return unlocked(1);
        at += mapping->bytes;
        let_go(mapping->memory);
        mapping->memory = NULL;
    }
    nothing_at(address, bytes);
    return unlocked(0);
}

int cuMemAlloc_v2(void **address, size_t bytes) {
    Memory *memory;
    int result = cuMemCreate(&memory, bytes, &(Properties){.location = 1});
    if (result) return result;
    cuMemAddressReserve(address, bytes);
    cuMemMap((Address)*address, bytes, 0, memory);
    return cuMemRelease(memory) | cuMemSetAccess(*address, bytes, &(Access){.flags = 3}, 1);
}

int cuMemAllocManaged(void **address, size_t bytes) { return cuMemAlloc_v2(address, bytes); }
int cuMemAllocAsync(void **address, size_t bytes) { return cuMemAlloc_v2(address, bytes); }
int cuIpcGetMemHandle(void *handle, Address address) { return 0; }

int cuMemFree_v2(Address address) {
    if (owner != getpid()) return 3;
    cuStreamSynchronize(NULL);
    locked();
    size_t bytes = unlocked(mapping_at(address) ? mapping_at(address)->bytes : 0);
    return bytes ? cuMemUnmap(address, bytes) | cuMemAddressFree((void *)address, bytes) : 1;
}

int cuMemFreeAsync(Address address) { return cuMemFree_v2(address); }

/* From CUDA 14 on, every call has a form that this library cannot know. */
int cuGetProcAddress_v2(const char *name, void **found, int version) {
    return *found = version < 14000 ? (void *)cuInit : (void *)cuDeviceGetCount, 0;
}
