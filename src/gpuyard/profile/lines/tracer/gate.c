/* Finds a moment at which no thread is in a CUDA call that gives the GPU work.
 *
 * CUPTI keeps state between the steps of one such call. In 12.8 and 13.0, enabling or disabling a
 * kind of record meanwhile crashes the job, and a forced flush returns buffers that it still writes.
 */
#include <pthread.h>
#include <string.h>
#include <time.h>

#include "tracer.h"

enum { DRIVER_API = 1, API_ENTER = 0, MOST_CALLS = 2048 };
enum { WAIT_MS = 100, HOLD_MS = 20, LONGEST_HOLD_MS = 1000, SETTLE_MS = 50 };
enum { PATIENCE_MS = 20000, HURRIED_MS = 1000 };

/* Loading code and making a context copy too. Queries and waits for a stream do not. */
static const char *const gated[] = {
    "cuLaunch",   "cuMem",       "cuGraph",      "cuModule",            "cuLibrary",
    "cuFuncLoad", "cuCtxCreate", "cuCtxDestroy", "cuKernelGetFunction", "cuDevicePrimaryCtxRe"};

static int (*subscribe)(void **, void *, void *), (*unsubscribe)(void *);
static int (*enable_callback)(uint32_t, void *, int, uint32_t);
static int (*name_of)(int, uint32_t, const char **);
static void *subscriber;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
/* While it is WANTED, the last thread to leave shuts it. */
static enum { OPEN, WANTED, SHUT } gate;
static int threads_inside;
static _Atomic int patience_ms = PATIENCE_MS;
/* 0 while there is none. A call may begin in one subscription, and end in another or in none. */
static _Atomic int subscription;
static _Thread_local struct { int subscription, depth; bool has_shut; } mine;

static struct timespec after(long ms) {
    struct timespec limit;
    clock_gettime(CLOCK_REALTIME, &limit);
    long ns = limit.tv_nsec + ms * 1000000;
    return (struct timespec){limit.tv_sec + ns / 1000000000, ns % 1000000000};
}

static bool is_barred(void) { return gate == SHUT || (gate == WANTED && !threads_inside); }

/* The limit is for a CUPTI that needs a lock which this thread holds. */
static void await_opening(void) {
    struct timespec limit = after(LONGEST_HOLD_MS);
    while (is_barred() && !pthread_cond_timedwait(&changed, &lock, &limit)) continue;
}

static void on_call(void *of_subscription, int domain, uint32_t call, const int *site) {
    int number = (int)(intptr_t)of_subscription;
    (void)domain, (void)call;
    if (number != subscription || mine.has_shut) return;
    if (mine.subscription != number) mine.subscription = number, mine.depth = 0;
    bool enters = *site == API_ENTER;
    bool is_outermost = enters ? !mine.depth++ : mine.depth && !--mine.depth;
    if (!is_outermost) return;
    pthread_mutex_lock(&lock);
    if (enters && is_barred()) await_opening();
    if (number == subscription) threads_inside += enters ? 1 : -1;
    if (!threads_inside && gate != OPEN) pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&lock);
}

static bool empties_within(long ms) {
    struct timespec limit = after(ms);
    while (threads_inside && !pthread_cond_timedwait(&changed, &lock, &limit)) continue;
    return !threads_inside;
}

/* Threads whose calls overlap are held back only briefly: one may wait for another's next call. */
bool shut_gate(void) {
    bool is_empty = false;
    pthread_mutex_lock(&lock);
    for (int ms = 0; !is_empty && ms < patience_ms; ms += WAIT_MS + HOLD_MS) {
        gate = WANTED;
        pthread_cond_broadcast(&changed);
        empties_within(WAIT_MS);
        gate = SHUT;
        is_empty = empties_within(HOLD_MS);
    }
    pthread_mutex_unlock(&lock);
    mine.has_shut = true;
    if (!is_empty) open_gate();
    return is_empty;
}

void open_gate(void) {
    mine.has_shut = false;
    pthread_mutex_lock(&lock);
    gate = OPEN;
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&lock);
}

void hurry_gate(void) { patience_ms = HURRIED_MS; }

static bool is_gated(uint32_t call) {
    const char *name = NULL;
    if (name_of(DRIVER_API, call, &name) || !name) return false;
    for (size_t i = 0; i < sizeof gated / sizeof *gated; i++)
        if (!strncmp(name, gated[i], strlen(gated[i]))) return true;
    return false;
}

bool load_gate(void *cupti) {
    return (subscribe = symbol_in(cupti, "cuptiSubscribe")) &&
           (unsubscribe = symbol_in(cupti, "cuptiUnsubscribe")) &&
           (enable_callback = symbol_in(cupti, "cuptiEnableCallback")) &&
           (name_of = symbol_in(cupti, "cuptiGetCallbackName"));
}

int watch_calls(void) {
    static int subscriptions;
    int result = subscribe(&subscriber, on_call, (void *)(intptr_t)++subscriptions);
    if (result) return result;
    pthread_mutex_lock(&lock);
    threads_inside = 0;
    subscription = subscriptions;
    pthread_mutex_unlock(&lock);
    bool has_any = false; /* a CUPTI that is newer than the driver refuses the calls that it lacks */
    for (uint32_t call = 1; call < MOST_CALLS; call++)
        if (is_gated(call)) has_any |= !(result = enable_callback(1, subscriber, DRIVER_API, call));
    /* A call that began before this cannot be seen, and so gets time to end. */
    nanosleep(&(struct timespec){0, SETTLE_MS * 1000000}, NULL);
    return has_any ? 0 : result;
}

void stop_watching_calls(void) {
    if (!subscription) return;
    subscription = 0;
    unsubscribe(subscriber);
}

void forget_calls(void) { subscription = 0; }
