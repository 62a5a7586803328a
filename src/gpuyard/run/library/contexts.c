#include "contexts.h"

#include <stdlib.h>

#include "blocks.h"
#include "caps.h"
#include "captures.h"
#include "gate.h"
#include "pacing.h"

enum { STREAM_NON_BLOCKING = 1 };

typedef struct Known {
    Context context;
    Event mark;
    Stream copies;
    struct Known *next;
} Known;

static Known *contexts;
static Context primary;

static bool is_known(Context context) {
    Known *known = contexts;
    while (known && known->context != context) known = known->next;
    return known;
}

static void remember(Context context) {
    if (is_known(context)) return;
    Known *known = allocated(sizeof *known);
    *known = (Known){.context = context, .next = contexts};
    contexts = known;
}

/* The driver has destroyed its event and stream, and what it allocated. */
static void forget(Context context) {
    for (Known **link = &contexts; *link; link = &(*link)->next)
        if ((*link)->context == context) {
            Known *gone = *link;
            *link = gone->next;
            free(gone);
            break;
        }
    if (!context) return;
    drop_blocks_of(context);
    forget_captures(context);
    forget_pace(context);
}

/* It can come to life unseen: after a reset, or under a green context, whose work it includes. */
static void find_primary(void) {
    unsigned flags;
    int active = 0;
    if (is_known(primary) || DRIVER(cuDevicePrimaryCtxGetState)(0, &flags, &active)) return;
    if (!active || DRIVER(cuDevicePrimaryCtxRetain)(&primary, 0)) return;
    DRIVER(cuDevicePrimaryCtxRelease_v2)(0);
    remember(primary);
}

Context current_context(void) {
    Context context = NULL;
    if (DRIVER(cuCtxGetCurrent)(&context) || !context || is_known(context)) return context;
    find_primary();
    return is_known(primary) ? primary : NULL;
}

static int mark_work(void) {
    if (!forbid_captures()) return NOT_READY;
    find_primary();
    int result = 0;
    for (Known *known = contexts; known && !result; known = known->next) {
        result = DRIVER(cuCtxSetCurrent)(known->context);
        if (!result && !known->mark)
            result = DRIVER(cuEventCreate)(&known->mark, EVENT_WITHOUT_TIMING);
        if (!result) result = DRIVER(cuCtxRecordEvent)(known->context, known->mark);
    }
    allow_captures();
    return result;
}

static int marked_work(void) {
    if (!forbid_captures()) return NOT_READY;
    int result = 0;
    for (Known *known = contexts; known && !result; known = known->next)
        if (known->mark) result = DRIVER(cuEventQuery)(known->mark);
    allow_captures();
    return result;
}

int poll_work(bool *is_marked) {
    int result = *is_marked ? 0 : mark_work();
    *is_marked = !result;
    return result ? result : marked_work();
}

int stream_for_copies(Stream *stream) {
    /* What cuMemCreate has made outlives every context. */
    int result = contexts ? 0 : DRIVER(cuDevicePrimaryCtxRetain)(&primary, 0);
    if (!result && !contexts) remember(primary);
    if (!result) result = DRIVER(cuCtxSetCurrent)(contexts->context);
    if (!result && !contexts->copies)
        result = DRIVER(cuStreamCreate)(&contexts->copies, STREAM_NON_BLOCKING);
    if (!result) *stream = contexts->copies;
    return result;
}

static bool fits_under_cap(Context context) {
    Context before = NULL;
    DRIVER(cuCtxGetCurrent)(&before);
    DRIVER(cuCtxSetCurrent)(context);
    bool fits = charge_context();
    DRIVER(cuCtxSetCurrent)(before);
    return fits;
}

/* Leaves the gate, after a call that has made a context. Only then is its size known. */
static int made(int result, const Context *context, bool is_primary, int device) {
    if (result) return leave(result);
    lock_memory();
    if (!cap_bytes() || fits_under_cap(*context)) {
        remember(*context);
        if (is_primary && device == 0) primary = *context;
    } else {
        if (is_primary) DRIVER(cuDevicePrimaryCtxRelease_v2)(device);
        if (!is_primary) DRIVER(cuCtxDestroy_v2)(*context);
        result = OUT_OF_MEMORY;
    }
    unlock_memory();
    return leave(result);
}

#define MAKES(symbol, is_primary, parameters, arguments)                    \
    EXPORTED int symbol parameters {                                        \
        enter();                                                            \
        return made(DRIVER(symbol) arguments, context, is_primary, device); \
    }

MAKES(cuDevicePrimaryCtxRetain, true, (Context *context, int device), (context, device))
MAKES(cuCtxCreate_v2, false, (Context *context, unsigned flags, int device),
      (context, flags, device))
MAKES(cuCtxCreate_v3, false, (Context *context, void *sms, int count, unsigned flags, int device),
      (context, sms, count, flags, device))
MAKES(cuCtxCreate_v4, false, (Context *context, void *settings, unsigned flags, int device),
      (context, settings, flags, device))

EXPORTED int cuCtxDestroy_v2(Context context) {
    lock_memory();
    int result = DRIVER(cuCtxDestroy_v2)(context);
    if (!result) forget(context);
    unlock_memory();
    return result;
}

static int end_primary(int (*end)(int), int device, bool resets) {
    lock_memory();
    unsigned flags;
    int result = end(device), active = !resets;
    if (!result && !resets) DRIVER(cuDevicePrimaryCtxGetState)(device, &flags, &active);
    if (!result && !active && device == 0) forget(primary);
    unlock_memory();
    return result;
}

#define ENDS_PRIMARY(symbol, resets) \
    EXPORTED int symbol(int device) { return end_primary(DRIVER(symbol), device, resets); }

ENDS_PRIMARY(cuDevicePrimaryCtxRelease, false)
ENDS_PRIMARY(cuDevicePrimaryCtxRelease_v2, false)
ENDS_PRIMARY(cuDevicePrimaryCtxReset, true)
ENDS_PRIMARY(cuDevicePrimaryCtxReset_v2, true)

const Hook context_hooks[] = {
    HOOK(cuDevicePrimaryCtxRetain, , 7000),
    HOOK(cuDevicePrimaryCtxRelease, _v2, 11000),
    HOOK(cuDevicePrimaryCtxRelease, , 7000),
    HOOK(cuDevicePrimaryCtxReset, _v2, 11000),
    HOOK(cuDevicePrimaryCtxReset, , 7000),
    HOOK(cuCtxCreate, _v4, 12050),
    HOOK(cuCtxCreate, _v3, 11040),
    HOOK(cuCtxCreate, _v2, 3020),
    HOOK(cuCtxDestroy, _v2, 4000),
    {0},
};
