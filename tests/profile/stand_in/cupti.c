/* A stand-in for libcuda and libcupti in one, with a GPU that runs what it is given in order.
 * Records have the layout of CUPTI's own header, which the build is given. */
#include <cupti_activity.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

typedef union {
    CUpti_ActivityKernel9 kernel;
    CUpti_ActivityMemcpy5 copy;
} Record;

enum { MOST = 1 << 16 };
static Record pending[MOST];
static size_t count;
static uint64_t busy_until;
static int is_on, traced;
static CUpti_BuffersCallbackRequestFunc request;
static CUpti_BuffersCallbackCompleteFunc complete;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static uint64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_REALTIME, &time);
    return time.tv_sec * 1000000000ull + time.tv_nsec;
}

CUresult cuInit(unsigned flags) {
    const char *path = getenv("CUDA_INJECTION64_PATH");
    if (path) ((int (*)(void))dlsym(dlopen(path, RTLD_NOW), "InitializeInjection"))();
    return 0;
}

CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice device) {
    for (int i = 0; i < 16; i++) {
        char digits[3] = {getenv("STAND_IN_UUID")[2 * i], getenv("STAND_IN_UUID")[2 * i + 1]};
        uuid->bytes[i] = (char)strtol(digits, NULL, 16);
    }
    return device ? CUDA_ERROR_INVALID_DEVICE : 0;
}

/* With 0 blocks, it is a copy from the host. */
void stand_in_launch(int microseconds, int blocks) {
    pthread_mutex_lock(&lock);
    uint64_t start = busy_until > now() ? busy_until : now();
    busy_until = start + 1000ull * microseconds;
    if (is_on && count % 1200 == 0) { /* CUPTI would ask for a buffer about now */
        uint8_t *buffer;
        size_t bytes, most;
        request(&buffer, &bytes, &most);
        complete(NULL, 0, buffer, bytes, 0);
    }
    if (is_on && count < MOST) {
        traced++;
        Record *record = memset(&pending[count++], 0, sizeof *record);
        if (blocks)
            record->kernel = (CUpti_ActivityKernel9){
                CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, .start = start, .end = busy_until,
                .gridX = 1, .gridY = blocks, .gridZ = 1,
                .name = blocks < 100 ? "_Z6narrowPf" : "_Z4widePf"};
        else
            record->copy = (CUpti_ActivityMemcpy5){CUPTI_ACTIVITY_KIND_MEMCPY,
                                                   CUPTI_ACTIVITY_MEMCPY_KIND_HTOD, .start = start,
                                                   .end = busy_until};
    }
    pthread_mutex_unlock(&lock);
}

int stand_in_traced(void) { return traced; }

void stand_in_synchronize(void) {
    struct timespec until = {busy_until / 1000000000, busy_until % 1000000000};
    clock_nanosleep(CLOCK_REALTIME, TIMER_ABSTIME, &until, NULL);
}

CUptiResult cuptiActivityRegisterCallbacks(CUpti_BuffersCallbackRequestFunc asks,
                                           CUpti_BuffersCallbackCompleteFunc gets) {
    request = asks, complete = gets;
    return getenv("STAND_IN_REFUSES") ? CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED : 0;
}

CUptiResult cuptiActivityEnable(CUpti_ActivityKind kind) { return is_on = 1, 0; }
CUptiResult cuptiActivityDisable(CUpti_ActivityKind kind) { return is_on = 0; }
CUptiResult cuptiGetTimestamp(uint64_t *time) { return *time = now(), 0; }
CUptiResult cuptiGetResultString(CUptiResult result, const char **words) { return *words = "REFUSED", 0; }
CUptiResult cuptiActivityGetNumDroppedRecords(CUcontext c, uint32_t s, size_t *n) { return *n = 0; }

CUptiResult cuptiActivityFlushAll(uint32_t flag) {
    pthread_mutex_lock(&lock);
    for (size_t done = 0; done < count;) {
        uint8_t *buffer;
        size_t bytes, most, some = 0;
        request(&buffer, &bytes, &most);
        for (; done < count && (some + 1) * sizeof(Record) <= bytes; some++) {
            Record *record = memcpy((Record *)buffer + some, &pending[done++], sizeof *record);
            if (record->kernel.end > now()) record->kernel.start = record->kernel.end = 0;
        }
        complete(NULL, 0, buffer, bytes, some * sizeof(Record));
    }
    count = 0;
    pthread_mutex_unlock(&lock);
    return 0;
}

CUptiResult cuptiActivityGetNextRecord(uint8_t *buffer, size_t bytes, CUpti_Activity **record) {
    *record = (CUpti_Activity *)(*record ? (uint8_t *)*record + sizeof(Record) : buffer);
    return (uint8_t *)*record < buffer + bytes ? 0 : CUPTI_ERROR_MAX_LIMIT_REACHED;
}
