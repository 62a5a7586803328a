/* CUPTI's records of kernels and copies. Their first fields are alike from CUDA 11 on. */
#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "tracer.h"

enum { MEMCPY = 1, MEMSET = 2, CONCURRENT_KERNEL = 10, FLUSH_FORCED = 1, RELAXED_CAPTURE = 2 };
enum { HOST_TO_DEVICE = 1, ARRAY_TO_HOST = 4 }; /* and the two between: copies to or from the host */
enum { BUFFER_BYTES = 1 << 18, ENOUGH_BUFFERS = 4, MOST_AT_ONCE = 1024, NAME_SLOTS = 4093 };
/* Before CUPTI 13.0 update 1, disabling kernels can deadlock with a thread that loads one, which it
 * does before the gate. There the tracing stays on between the windows. */
enum { PAUSES_FROM_VERSION = 130001 };
enum { OPERATIONS_A_SECOND = 2500 }; /* up to which windows.py makes no pause */
static const int kinds[] = {CONCURRENT_KERNEL, MEMCPY, MEMSET};

/* A copy or a memset ends after `stream`. */
typedef struct {
    uint32_t kind;
    uint8_t copy_kind, unused[11];
    uint64_t start, end;
    union {
        uint32_t copy_device;
        uint64_t completed;
    };
    uint32_t device, context, stream, grid[3], block[3], other[5];
    uint64_t grid_id;
    const char *name;
} Record;

/* One that has no name is a copy or a memset; it has 0 blocks if it goes to or from the host. */
typedef struct {
    uint64_t start, end, name;
    uint32_t blocks, device;
} Operation;

typedef struct {
    uint64_t cupti_ns, wall_ns;
} Moment;

static struct {
    int (*register_callbacks)(void *, void *), (*enable)(int), (*disable)(int), (*flush)(uint32_t);
    int (*next)(uint8_t *, size_t, Record **), (*timestamp)(uint64_t *);
    int (*version)(uint32_t *);
    int (*words)(int, const char **), (*dropped)(void *, uint32_t, size_t *);
} cupti;
static int (*uuid_of)(void *, int), (*exchange_capture_mode)(int *);
static pthread_mutex_t reading = PTHREAD_MUTEX_INITIALIZER;
static const char *told_names[NAME_SLOTS];
static _Atomic unsigned buffers, operations;
static Moment opened;
static _Atomic bool is_open;
static bool is_awaited, is_enabled, can_pause;

static const char *words_for(int result) {
    const char *words = "an unknown error";
    if (result) cupti.words(result, &words);
    return result ? words : NULL;
}

static Moment now(void) {
    Moment moment = {0};
    struct timespec wall;
    cupti.timestamp(&moment.cupti_ns);
    clock_gettime(CLOCK_REALTIME, &wall);
    moment.wall_ns = (uint64_t)wall.tv_sec * 1000000000 + (uint64_t)wall.tv_nsec;
    return moment;
}

static Operation of_kernel(const Record *record) {
    const char *name = record->name ? record->name : "?";
    const char **slot = &told_names[(uintptr_t)name % NAME_SLOTS];
    if (*slot != name) tell(NAME, &name, sizeof name, *slot = name);
    uint64_t blocks = (uint64_t)record->grid[0] * record->grid[1] * record->grid[2];
    if (blocks > UINT32_MAX) blocks = UINT32_MAX;
    return (Operation){record->start, record->end, (uintptr_t)name, blocks, record->device};
}

static Operation of_copy(const Record *record) {
    int way = record->kind == MEMCPY ? record->copy_kind : 0;
    bool is_with_host = way >= HOST_TO_DEVICE && way <= ARRAY_TO_HOST;
    return (Operation){record->start, record->end, 0, !is_with_host, record->copy_device};
}

static void give_buffer(uint8_t **buffer, size_t *bytes, size_t *most_records) {
    *buffer = malloc(BUFFER_BYTES);
    *bytes = *buffer ? BUFFER_BYTES : 0;
    *most_records = 0;
    if (++buffers % ENOUGH_BUFFERS == 0 && is_open) tell(ENOUGH, NULL, 0, "");
}

static void take_buffer(void *context, uint32_t stream, uint8_t *buffer, size_t all, size_t bytes) {
    static Operation some[MOST_AT_ONCE];
    (void)context, (void)stream, (void)all;
    pthread_mutex_lock(&reading);
    size_t count = 0;
    if (!is_open) bytes = 0;
    for (Record *record = NULL; bytes && !cupti.next(buffer, bytes, &record); operations++) {
        if (record->kind == CONCURRENT_KERNEL) some[count++] = of_kernel(record);
        if (record->kind == MEMCPY || record->kind == MEMSET) some[count++] = of_copy(record);
        if (count < MOST_AT_ONCE) continue;
        tell(OPERATIONS, some, sizeof some, "");
        count = 0;
    }
    if (count) tell(OPERATIONS, some, count * sizeof *some, "");
    pthread_mutex_unlock(&reading);
    free(buffer);
}

static void *in_driver(const char *name) {
    void *driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    return driver ? symbol_in(driver, name) : NULL;
}

static void tell_devices(void) {
    struct {
        int32_t number;
        uint8_t uuid[16];
    } device = {0};
    for (; uuid_of && !uuid_of(device.uuid, device.number); device.number++)
        tell(DEVICE, &device, sizeof device, "");
}

static const char *enable_all(void) {
    int result = 0;
    is_enabled = true;
    for (size_t i = 0; !result && i < sizeof kinds / sizeof *kinds; i++)
        result = cupti.enable(kinds[i]);
    return words_for(result);
}

static void disable_all(void) {
    is_enabled = false;
    for (size_t i = 0; i < sizeof kinds / sizeof *kinds; i++) cupti.disable(kinds[i]);
}

const char *load_cupti(const char *path) {
    void *library = dlopen(path, RTLD_NOW);
    if (!library) return dlerror();
    cupti.register_callbacks = symbol_in(library, "cuptiActivityRegisterCallbacks");
    bool has_all = cupti.register_callbacks && load_gate(library) &&
                   (cupti.enable = symbol_in(library, "cuptiActivityEnable")) &&
                   (cupti.disable = symbol_in(library, "cuptiActivityDisable")) &&
                   (cupti.flush = symbol_in(library, "cuptiActivityFlushAll")) &&
                   (cupti.next = symbol_in(library, "cuptiActivityGetNextRecord")) &&
                   (cupti.dropped = symbol_in(library, "cuptiActivityGetNumDroppedRecords")) &&
                   (cupti.timestamp = symbol_in(library, "cuptiGetTimestamp")) &&
                   (cupti.version = symbol_in(library, "cuptiGetVersion")) &&
                   (cupti.words = symbol_in(library, "cuptiGetResultString"));
    uint32_t version = 0;
    can_pause = has_all && !cupti.version(&version) && version >= PAUSES_FROM_VERSION;
    uuid_of = in_driver("cuDeviceGetUuid_v2");
    exchange_capture_mode = in_driver("cuThreadExchangeStreamCaptureMode");
    return has_all ? NULL : "that library lacks CUPTI's calls";
}

/* Behind the shut gate. What has been launched and has not yet ended comes with no times. */
static void take_records(bool disables) {
    if (disables) disable_all();
    cupti.flush(FLUSH_FORCED);
}

static void begin_window(Moment at) {
    pthread_mutex_lock(&reading);
    memset(told_names, 0, sizeof told_names); /* an unloaded kernel's address may be another's */
    pthread_mutex_unlock(&reading);
    buffers = operations = 0;
    opened = at;
    is_open = true;
}

/* The first window begins here, before any context or graph is made, and any work is launched. */
const char *begin_cupti(void) {
    const char *failure = words_for(watch_calls());
    if (!failure) failure = words_for(cupti.register_callbacks(give_buffer, take_buffer));
    if (!failure && shut_gate()) {
        if ((failure = enable_all())) disable_all();
        else begin_window(now());
        open_gate();
    }
    if (failure) stop_watching_calls();
    return failure;
}

/* One that could not be opened or closed, since the job stayed in a call, has no length. */
static void tell_window(Moment closed) {
    struct {
        Moment opened, closed;
        size_t dropped;
    } window = {opened, closed, 0};
    cupti.dropped(NULL, 0, &window.dropped);
    tell_devices();
    tell(WINDOW, &window, sizeof window, "");
    is_awaited = false;
}

const char *open_window(void) {
    /* Or a call that CUPTI makes on this thread could spoil another thread's capture. */
    if (exchange_capture_mode) exchange_capture_mode(&(int){RELAXED_CAPTURE});
    is_awaited = true;
    if (is_open) return NULL;
    if (!shut_gate()) {
        tell_window(opened);
        return NULL;
    }
    if (is_enabled) take_records(false); /* which are of no window */
    const char *failure = is_enabled ? NULL : enable_all();
    begin_window(now());
    open_gate();
    return failure;
}

/* After one with few operations the next begins at once, or a long call could fall between them. */
void close_window(void) {
    if (!is_awaited) return;
    bool is_shut = shut_gate();
    Moment closed = now();
    if (is_shut) {
        take_records(false);
        is_open = operations <= OPERATIONS_A_SECOND * 1e-9 * (closed.wall_ns - opened.wall_ns);
        if (!is_open && can_pause) take_records(true);
        open_gate();
    }
    tell_window(is_shut ? closed : opened);
    if (is_open) begin_window(closed);
}

void end_cupti(void) {
    close_window();
    is_open = false;
    if (is_enabled && shut_gate()) {
        take_records(true);
        open_gate();
    }
    stop_watching_calls();
}
