#include "captures.h"

#include <pthread.h>
#include <stdlib.h>

#include "blocks.h"

enum { CAPTURE_INVALIDATED = 901, CAPTURE_UNJOINED = 904, CAPTURE_MODE_RELAXED = 2 };

typedef struct Capture {
    Stream stream;
    Context context;
    struct Capture *next;
} Capture;

static pthread_rwlock_t lock = PTHREAD_RWLOCK_INITIALIZER;
static Capture *under_way;
static _Atomic int count;

void before_capture(Stream stream) {
    Capture *capture = allocated(sizeof *capture);
    DRIVER(cuCtxGetCurrent)(&capture->context);
    pthread_rwlock_wrlock(&lock);
    capture->stream = stream;
    capture->next = under_way;
    under_way = capture;
    count++;
    pthread_rwlock_unlock(&lock);
}

/* The latest capture of the stream; with a context, that of any of its streams. */
static bool forget_one(Stream stream, Context context) {
    if (!count) return false;
    pthread_rwlock_wrlock(&lock);
    Capture **link = &under_way, *gone;
    while (*link && (context ? (*link)->context != context : (*link)->stream != stream))
        link = &(*link)->next;
    if ((gone = *link)) {
        *link = gone->next;
        count--;
    }
    pthread_rwlock_unlock(&lock);
    bool found = gone;
    free(gone);
    return found;
}

int began_capture(Stream stream, int result) {
    if (result) forget_one(stream, NULL);
    return result;
}

void forget_captures(Context context) {
    while (forget_one(NULL, context)) continue;
}

bool forbid_captures(void) {
    pthread_rwlock_rdlock(&lock);
    if (!under_way) return true;
    allow_captures();
    return false;
}

void allow_captures(void) { pthread_rwlock_unlock(&lock); }

void allow_calls_in_captures(void) {
    DRIVER(cuThreadExchangeStreamCaptureMode)(&(int){CAPTURE_MODE_RELAXED});
}

static int ended(Stream stream, int result) {
    if (!result || result == CAPTURE_INVALIDATED || result == CAPTURE_UNJOINED)
        forget_one(stream, NULL);
    return result;
}

EXPORTED int cuStreamEndCapture(Stream stream, void *graph) {
    return ended(stream, DRIVER(cuStreamEndCapture)(stream, graph));
}

EXPORTED int cuStreamEndCapture_ptsz(Stream stream, void *graph) {
    return ended(stream, DRIVER(cuStreamEndCapture_ptsz)(stream, graph));
}

EXPORTED int cuStreamDestroy_v2(Stream stream) {
    return ended(stream, DRIVER(cuStreamDestroy_v2)(stream));
}

const Hook capture_hooks[] = {
    TWIN_HOOKS(cuStreamEndCapture, , 10000, _ptsz),
    HOOK(cuStreamDestroy, _v2, 4000),
    {0},
};
