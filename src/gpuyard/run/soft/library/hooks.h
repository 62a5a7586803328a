/* The library that is preloaded into a job on a soft slice, and into a job under `try`.
 *
 * It is linked without symbol versions, so that it also loads in a container's older glibc.
 */
#pragma once

#define EXPORTED __attribute__((visibility("default")))

enum { NOT_INITIALIZED = 3 };

/* A call of the driver that this library stands in for. */
typedef struct {
    const char *symbol;  /* as the linker and dlsym know it */
    const char *name;    /* as cuGetProcAddress knows it, without a suffix */
    int since;           /* the first version of CUDA in which `name` means `symbol` */
    void *ours;
    void *per_thread;    /* the twin `symbol_ptsz`, for programs with a default stream a thread */
} Hook;

/* Each ends with an empty row. */
extern const Hook cap_hooks[], launch_hooks[];

/* The driver's own function, or NULL while the driver is not loaded. */
void *in_driver(const char *symbol);

char *getenv(const char *);
