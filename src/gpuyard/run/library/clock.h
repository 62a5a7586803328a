/* Telling the time, and sleeping. */
#pragma once

#include <stdint.h>
#include <time.h>

enum { US = 1000, MS = 1000 * US, SECOND = 1000 * MS };

static inline int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * SECOND + now.tv_nsec;
}

static inline double seconds(void) { return (double)now_ns() / SECOND; }

/* A signal ends it early. */
static inline void sleep_ns(int64_t ns) {
    nanosleep(&(struct timespec){ns / SECOND, ns % SECOND}, NULL);
}

static inline int64_t within(int64_t least, int64_t value, int64_t most) {
    return value < least ? least : value > most ? most : value;
}
