/* Launches. Under `try` they are counted by their shape, in the file that GPUYARD_LAUNCHES names.
 *
 * All the job's processes share that file. profile/trials/launches.py makes it and reads it.
 */
#include <fcntl.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "gate.h"
#include "hooks.h"

enum { SLOT_BITS = 12, SLOTS = 1 << SLOT_BITS };

typedef struct {
    uint64_t count, last_ns;
} Slot;

/* The grid, the block and the shared memory: also how CUlaunchConfig begins. */
typedef struct {
    unsigned sizes[7];
} Shape;

static Slot *slots;

__attribute__((constructor)) static void open_counts(void) {
    const char *path = getenv("GPUYARD_LAUNCHES");
    int file = path ? open(path, O_RDWR | O_CLOEXEC) : -1;
    if (file < 0) return;
    size_t bytes = SLOTS * sizeof(Slot);
    if (lseek(file, 0, SEEK_END) == (off_t)bytes) {
        void *mapped = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
        if (mapped != MAP_FAILED) slots = mapped;
    }
    close(file);
}

/* Passes the driver's result on, and counts the launch if it succeeded. */
static int counted(int result, const Shape *shape) {
    if (result || !slots) return result;
    uint64_t hash = 0;
    for (size_t i = 0; i < sizeof shape->sizes / sizeof *shape->sizes; i++)
        hash = (hash + shape->sizes[i]) * 0x9e3779b97f4a7c15u;
    Slot *slot = &slots[hash >> (64 - SLOT_BITS)];
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    slot->last_ns = (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
    __atomic_fetch_add(&slot->count, 1, __ATOMIC_RELEASE);
    return result;
}

/* Each call has a twin with the suffix _ptsz, and so is defined twice. */
#define LAUNCH(symbol, shape, parameters, arguments)      \
    EXPORTED int symbol parameters {                      \
        static int(*_Atomic launch) parameters;           \
        if (!launch) launch = in_driver(#symbol);         \
        if (!launch) return NOT_INITIALIZED;              \
        enter();                                          \
        return counted(leave(launch arguments), shape);   \
    }

#define KERNEL(symbol)                                                                         \
    LAUNCH(symbol, (&(Shape){{gx, gy, gz, bx, by, bz, shared}}),                               \
           (void *kernel, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,     \
            unsigned bz, unsigned shared, void *stream, void **values, void **extra),          \
           (kernel, gx, gy, gz, bx, by, bz, shared, stream, values, extra))
#define KERNEL_EX(symbol)                                                                      \
    LAUNCH(symbol, config, (const Shape *config, void *kernel, void **values, void **extra),   \
           (config, kernel, values, extra))
#define GRAPH(symbol) LAUNCH(symbol, &(Shape){{0}}, (void *graph, void *stream), (graph, stream))

KERNEL(cuLaunchKernel)
KERNEL(cuLaunchKernel_ptsz)
KERNEL_EX(cuLaunchKernelEx)
KERNEL_EX(cuLaunchKernelEx_ptsz)
GRAPH(cuGraphLaunch)
GRAPH(cuGraphLaunch_ptsz)

const Hook launch_hooks[] = {
    TWIN_HOOKS(cuLaunchKernel, , 0, _ptsz),
    TWIN_HOOKS(cuLaunchKernelEx, , 0, _ptsz),
    TWIN_HOOKS(cuGraphLaunch, , 0, _ptsz),
    {0},
};
