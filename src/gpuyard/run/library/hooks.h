/* The library that is preloaded into a job that is capped, may be parked, lends, or is tried.
 *
 * It is linked without symbol versions, so that it also loads in a container's older glibc.
 */
#pragma once

#define EXPORTED __attribute__((visibility("default")))

/* The driver's results. */
enum {
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NOT_INITIALIZED = 3,
    NOT_READY = 600,
    NOT_SUPPORTED = 801,
};

/* A call of the driver that this library stands in for. */
typedef struct {
    const char *symbol; /* as the linker and dlsym know it */
    const char *name;   /* as cuGetProcAddress knows it, without a suffix */
    int since;          /* the first version of CUDA in which `name` means `symbol` */
    void *ours;
    void *per_thread; /* the twin `symbol_ptsz` or `symbol_ptds`, for a default stream a thread */
} Hook;

#define HOOK(name, suffix, since) {#name #suffix, #name, since, name##suffix, 0}
#define TWIN_HOOKS(name, suffix, since, twin) \
    {#name #suffix, #name, since, name##suffix, name##suffix##twin}

/* Each ends with an empty row. Of two rows with one name, the later version comes first. */
extern const Hook cap_hooks[], launch_hooks[], gated_hooks[], capture_hooks[], context_hooks[],
    allocation_hooks[], handle_hooks[], nvml_hooks[];

/* The driver's own function, or NULL while the driver is not loaded. */
void *in_driver(const char *symbol);
void *in_nvml(const char *symbol);

/* It is `kept` for the next time. GCC would read a call through the atomic itself plainly. */
static inline void *once_in_driver(void *_Atomic *kept, const char *symbol) {
    void *call = *kept;
    return call ? call : (*kept = in_driver(symbol));
}

/* Whether the program has asked for a form of a hooked call that is newer than this library. */
extern _Atomic int has_unknown_call;
