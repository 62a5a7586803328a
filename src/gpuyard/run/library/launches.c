/* Launches. Under `try` they are counted by their shape, in the file that GPUYARD_LAUNCHES names.
 *
 * All the job's processes share that file. profile/trials/launches.py makes it and reads it.
 */
#include <fcntl.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "clock.h"
#include "gate.h"
#include "hooks.h"
#include "pacing.h"
#include "tally.h"

enum { SLOT_BITS = 12, SLOTS = 1 << SLOT_BITS };

typedef struct {
    uint64_t count, last_ns;
} Slot;

/* How CUlaunchConfig begins. The sizes are of the grid, the block and the shared memory. */
typedef struct {
    unsigned sizes[7];
    Stream stream;
} Shape;

/* What a stream of 0 means to a call, by its suffix. */
#define LEGACY_STREAM ((Stream)1)
#define THREAD_STREAM ((Stream)2)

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

static uint64_t hash_of(const Shape *shape) {
    uint64_t hash = 0;
    for (size_t i = 0; i < sizeof shape->sizes / sizeof *shape->sizes; i++)
        hash = (hash + shape->sizes[i]) * 0x9e3779b97f4a7c15u;
    return hash;
}

/* Passes the driver's result on, and counts the launch if it succeeded. */
static int counted(int result, uint64_t hash) {
    if (!result) tally_launch();
    if (result || !slots) return result;
    Slot *slot = &slots[hash >> (64 - SLOT_BITS)];
    slot->last_ns = (uint64_t)now_ns();
    __atomic_fetch_add(&slot->count, 1, __ATOMIC_RELEASE);
    return result;
}

/* Each call has a twin with the suffix _ptsz, and so is defined twice. */
#define LAUNCH(symbol, default_stream, given_shape, parameters, arguments)     \
    EXPORTED int symbol parameters {                                           \
        static void *_Atomic kept;                                             \
        int(*launch) parameters = once_in_driver(&kept, #symbol);              \
        if (!launch) return NOT_INITIALIZED;                                   \
        const Shape *shape = given_shape;                                      \
        if (!shape) return INVALID_VALUE;                                      \
        uint64_t hash = hash_of(shape), kind = hash + (uintptr_t)work;         \
        Stream into = shape->stream ? shape->stream : default_stream;          \
        await_pace(kind);                                                      \
        enter();                                                               \
        Mark *mark = before_launch(kind, into);                                \
        return counted(leave(after_launch(mark, into, launch arguments)), hash); \
    }

#define KERNEL(symbol, default_stream)                                                     \
    LAUNCH(symbol, default_stream, (&(Shape){{gx, gy, gz, bx, by, bz, shared}, stream}),   \
           (void *work, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,   \
            unsigned bz, unsigned shared, Stream stream, void **values, void **extra),     \
           (work, gx, gy, gz, bx, by, bz, shared, stream, values, extra))
#define KERNEL_EX(symbol, default_stream)                                                  \
    LAUNCH(symbol, default_stream, config,                                                 \
           (const Shape *config, void *work, void **values, void **extra),                 \
           (config, work, values, extra))
#define GRAPH(symbol, default_stream)                                                      \
    LAUNCH(symbol, default_stream, (&(Shape){{0}, stream}), (void *work, Stream stream),   \
           (work, stream))

KERNEL(cuLaunchKernel, LEGACY_STREAM)
KERNEL(cuLaunchKernel_ptsz, THREAD_STREAM)
KERNEL_EX(cuLaunchKernelEx, LEGACY_STREAM)
KERNEL_EX(cuLaunchKernelEx_ptsz, THREAD_STREAM)
GRAPH(cuGraphLaunch, LEGACY_STREAM)
GRAPH(cuGraphLaunch_ptsz, THREAD_STREAM)

const Hook launch_hooks[] = {
    TWIN_HOOKS(cuLaunchKernel, , 0, _ptsz),
    TWIN_HOOKS(cuLaunchKernelEx, , 0, _ptsz),
    TWIN_HOOKS(cuGraphLaunch, , 0, _ptsz),
    {0},
};
