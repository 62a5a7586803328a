#include "captures.h"

#include <pthread.h>

#include "driver.h"
#include "gate.h"

enum { CAPTURE_INVALIDATED = 901, CAPTURE_UNJOINED = 904 };

static pthread_rwlock_t beginning = PTHREAD_RWLOCK_INITIALIZER;
static _Atomic int under_way;

void before_capture(void) {
    enter();
    pthread_rwlock_wrlock(&beginning);
    under_way++;
    pthread_rwlock_unlock(&beginning);
}

int began_capture(int result) {
    if (result) under_way--;
    return leave(result);
}

static int ended_capture(int result) {
    if (!result || result == CAPTURE_INVALIDATED || result == CAPTURE_UNJOINED) under_way--;
    return result;
}

bool forbid_captures(void) {
    pthread_rwlock_rdlock(&beginning);
    if (under_way <= 0) return true;
    allow_captures();
    return false;
}

void allow_captures(void) { pthread_rwlock_unlock(&beginning); }

EXPORTED int cuStreamEndCapture(Stream stream, void *graph) {
    return ended_capture(DRIVER(cuStreamEndCapture)(stream, graph));
}

EXPORTED int cuStreamEndCapture_ptsz(Stream stream, void *graph) {
    return ended_capture(DRIVER(cuStreamEndCapture_ptsz)(stream, graph));
}

const Hook capture_hooks[] = {TWIN_HOOKS(cuStreamEndCapture, , 10000, _ptsz), {0}};
