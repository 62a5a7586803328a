/* CUPTI serves one client. So the calls with which a profiler of the job's own begins lead here
 * first, by linking or by dlsym, and the tracing ends before they go on.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>

#include "tracer.h"

enum { CUPTI_NOT_INITIALIZED = 15 };
typedef void *Lookup(void *, const char *);
typedef int Call(void *, void *, void *, void *);

#define FIRST_CALLS(X)                                                                \
    X(cuptiSubscribe) X(cuptiSubscribe_v2) X(cuptiActivityRegisterCallbacks)          \
    X(cuptiActivityEnable) X(cuptiActivityRegisterTimestampCallback) X(cuptiFinalize) \
    X(cuptiProfilerInitialize)

/* That of libc, or of another preloaded library. */
static Lookup *next_dlsym(void) {
    static Lookup *_Atomic found;
    static const char *const versions[] = {"GLIBC_2.34", "GLIBC_2.17", "GLIBC_2.2.5"};
    for (size_t i = 0; !found && i < sizeof versions / sizeof *versions; i++) {
        Lookup *of_libc = (Lookup *)dlvsym(RTLD_NEXT, "dlsym", versions[i]);
        Lookup *next = of_libc ? (Lookup *)of_libc(RTLD_NEXT, "dlsym") : NULL;
        found = next ? next : of_libc;
    }
    return found;
}

void *symbol_in(void *handle, const char *name) { return next_dlsym()(handle, name); }

/* The caller's own libcupti, which may be loaded for it alone. */
static Call *real_call(const char *name, void *caller) {
    Dl_info from = {0};
    dladdr(caller, &from);
    if (!from.dli_fname || !strstr(from.dli_fname, "libcupti")) step_aside();
    Call *call = (Call *)symbol_in(RTLD_NEXT, name);
    const char *places[] = {from.dli_fname, "libcupti.so.13", "libcupti.so.12", "libcupti.so"};
    for (size_t i = 0; !call && i < sizeof places / sizeof *places; i++) {
        void *library = places[i] ? dlopen(places[i], RTLD_LAZY | RTLD_NOLOAD) : NULL;
        if (library) call = (Call *)symbol_in(library, name);
    }
    return call;
}

#define HOOK(name)                                                    \
    EXPORTED int name(void *a, void *b, void *c, void *d) {           \
        Call *call = real_call(#name, __builtin_return_address(0));   \
        return call ? call(a, b, c, d) : CUPTI_NOT_INITIALIZED;       \
    }
FIRST_CALLS(HOOK)

#define IS_NAMED(call) || !strcmp(name, #call)

EXPORTED void *dlsym(void *handle, const char *name) {
    if (name[0] == 'c' && (false FIRST_CALLS(IS_NAMED))) step_aside();
    /* This must stay a tail call: RTLD_NEXT means "after the caller", found by its address. */
    return next_dlsym()(handle, name);
}
