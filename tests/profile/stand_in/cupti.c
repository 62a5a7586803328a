/* A stand-in for libcuda and libcupti in one, with a GPU that runs what it is given in order.
 * Records have the layout of CUPTI's own header, which the build is given.
 * As CUPTI may, it crashes if tracing is switched in the middle of a launch or a copy. */
#include <cupti_activity.h>
#include <cupti_driver_cbid.h>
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
static int is_on, traced, pauses;
static _Atomic int calls_under_way;
static CUpti_CallbackFunc _Atomic subscriber;
static void *subscribers_data;
static _Atomic char is_watched[CUPTI_DRIVER_TRACE_CBID_SIZE];
enum { LAUNCH = CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel, COPY = CUPTI_DRIVER_TRACE_CBID_cuMemcpy };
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

static void call_back(int call, CUpti_ApiCallbackSite site) {
    CUpti_CallbackFunc callback = subscriber;
    if (site == CUPTI_API_EXIT) calls_under_way--;
    if (callback && is_watched[call])
        callback(subscribers_data, CUPTI_CB_DOMAIN_DRIVER_API, call, &(CUpti_CallbackData){site});
    if (site == CUPTI_API_ENTER) calls_under_way++;
}

static void enqueue(int microseconds, int blocks) {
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

void stand_in_launch(int microseconds, int blocks) {
    call_back(LAUNCH, CUPTI_API_ENTER);
    enqueue(microseconds, blocks);
    call_back(LAUNCH, CUPTI_API_EXIT);
}

int stand_in_traced(void) { return traced; }
int stand_in_pauses(void) { return pauses; }

void stand_in_synchronize(void) {
    struct timespec until = {busy_until / 1000000000, busy_until % 1000000000};
    clock_nanosleep(CLOCK_REALTIME, TIMER_ABSTIME, &until, NULL);
}

/* From the host. It returns once the GPU has done it. */
void stand_in_copy(int microseconds) {
    call_back(COPY, CUPTI_API_ENTER);
    enqueue(microseconds, 0);
    stand_in_synchronize();
    call_back(COPY, CUPTI_API_EXIT);
}

CUptiResult cuptiSubscribe(CUpti_SubscriberHandle *handle, CUpti_CallbackFunc to, void *data) {
    if (subscriber) return CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED;
    return subscribers_data = data, subscriber = to, 0;
}

CUptiResult cuptiUnsubscribe(CUpti_SubscriberHandle handle) {
    is_watched[LAUNCH] = is_watched[COPY] = 0;
    return subscriber = NULL, 0;
}

CUptiResult cuptiEnableCallback(uint32_t on, CUpti_SubscriberHandle handle,
                                CUpti_CallbackDomain domain, CUpti_CallbackId call) {
    if (call != LAUNCH && call != COPY) return CUPTI_ERROR_INVALID_PARAMETER; /* a newer driver's */
    return is_watched[call] = on && domain == CUPTI_CB_DOMAIN_DRIVER_API, 0;
}

CUptiResult cuptiGetCallbackName(CUpti_CallbackDomain domain, uint32_t call, const char **name) {
    *name = call == LAUNCH ? "cuLaunchKernel" : call == COPY ? "cuMemcpy" : "cuMemOther";
    return call < CUPTI_DRIVER_TRACE_CBID_SIZE ? 0 : CUPTI_ERROR_INVALID_PARAMETER;
}

CUptiResult cuptiGetResultString(CUptiResult result, const char **words) {
    int is_held = result == CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED;
    return *words = is_held ? "CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED" : "REFUSED", 0;
}

CUptiResult cuptiGetVersion(uint32_t *version) {
    return *version = getenv("STAND_IN_VERSION") ? atoi(getenv("STAND_IN_VERSION")) : 130001, 0;
}

static CUptiResult switch_to(int on) {
    if (calls_under_way) abort();
    pauses += is_on && !on;
    return is_on = on, 0;
}

CUptiResult cuptiActivityRegisterCallbacks(CUpti_BuffersCallbackRequestFunc asks,
                                           CUpti_BuffersCallbackCompleteFunc gets) {
    request = asks, complete = gets;
    return getenv("STAND_IN_REFUSES") ? CUPTI_ERROR_NOT_SUPPORTED : 0;
}

CUptiResult cuptiActivityEnable(CUpti_ActivityKind kind) { return switch_to(1); }
CUptiResult cuptiActivityDisable(CUpti_ActivityKind kind) { return switch_to(0); }
CUptiResult cuptiGetTimestamp(uint64_t *time) { return *time = now(), 0; }
CUptiResult cuptiActivityGetNumDroppedRecords(CUcontext c, uint32_t s, size_t *n) { return *n = 0; }

CUptiResult cuptiActivityFlushAll(uint32_t flag) {
    if (is_on && calls_under_way) abort();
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
