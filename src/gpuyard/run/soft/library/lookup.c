/* Programs find the driver's calls by linking, by dlsym or by cuGetProcAddress. All three lead to
 * this library's hooks.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <string.h>

#include "hooks.h"

enum { PER_THREAD_DEFAULT_STREAM = 1 << 1 };

typedef void *Lookup(void *, const char *);

static Lookup *real_dlsym(void) {
    static Lookup *found;
    static const char *const versions[] = {"GLIBC_2.34", "GLIBC_2.17", "GLIBC_2.2.5"};
    for (size_t i = 0; !found && i < sizeof versions / sizeof *versions; i++)
        found = (Lookup *)dlvsym(RTLD_NEXT, "dlsym", versions[i]);
    return found;
}

void *in_driver(const char *symbol) {
    static void *driver;
    if (!driver) driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    return driver ? real_dlsym()(driver, symbol) : NULL;
}

static void swap(const char *name, void **function, int version, uint64_t flags);

EXPORTED int cuGetProcAddress(const char *name, void **function, int version, uint64_t flags) {
    int (*ask)(const char *, void **, int, uint64_t) = in_driver("cuGetProcAddress");
    int result = ask ? ask(name, function, version, flags) : NOT_INITIALIZED;
    if (!result) swap(name, function, version, flags);
    return result;
}

EXPORTED int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags,
                                 void *status) {
    int (*ask)(const char *, void **, int, uint64_t, void *) = in_driver("cuGetProcAddress_v2");
    int result = ask ? ask(name, function, version, flags, status) : NOT_INITIALIZED;
    if (!result) swap(name, function, version, flags);
    return result;
}

/* Of two rows with one name, the later version comes first. */
static const Hook lookup_hooks[] = {
    {"cuGetProcAddress_v2", "cuGetProcAddress", 12000, cuGetProcAddress_v2},
    {"cuGetProcAddress", "cuGetProcAddress", 0, cuGetProcAddress},
    {0},
};
static const Hook *const tables[] = {lookup_hooks, cap_hooks, launch_hooks, NULL};

static void swap(const char *name, void **function, int version, uint64_t flags) {
    for (const Hook *const *table = tables; *table && *function; table++)
        for (const Hook *hook = *table; hook->symbol; hook++)
            if (!strcmp(name, hook->name) && version >= hook->since) {
                int per_thread = hook->per_thread && (flags & PER_THREAD_DEFAULT_STREAM);
                *function = per_thread ? hook->per_thread : hook->ours;
                return;
            }
}

static void *ours(const char *symbol) {
    for (const Hook *const *table = tables; *table; table++)
        for (const Hook *hook = *table; hook->symbol; hook++) {
            size_t length = strlen(hook->symbol);
            if (strncmp(symbol, hook->symbol, length)) continue;
            if (!symbol[length]) return hook->ours;
            if (!strcmp(symbol + length, "_ptsz")) return hook->per_thread;
        }
    return NULL;
}

EXPORTED void *dlsym(void *handle, const char *name) {
    void *replacement = handle == RTLD_NEXT ? NULL : ours(name);
    if (replacement && real_dlsym()(handle, name)) return replacement;
    /* This must stay a tail call: RTLD_NEXT means "after the caller", found by its address. */
    return real_dlsym()(handle, name);
}
