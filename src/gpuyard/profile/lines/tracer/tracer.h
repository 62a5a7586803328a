/* The library that traces a job's kernels through CUPTI, for as long as gpuyard asks. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EXPORTED __attribute__((visibility("default")))

/* The first field of each message to gpuyard. profile/lines/protocol.py has the same. */
typedef enum { OPERATIONS = 1, NAME, DEVICE, WINDOW, FAILED, TAKEN, ENOUGH } MessageKind;

/* session.c */
void tell(MessageKind kind, const void *head, size_t head_bytes, const char *text);
/* Ends the tracing for good, since the job is about to use CUPTI itself. */
void step_aside(void);

/* activity.c. Each gives CUPTI's words for what went wrong, or NULL. */
const char *load_cupti(const char *path);
const char *begin_cupti(void);
const char *open_window(void);
void close_window(void);
void end_cupti(void);

/* gate.c */
bool load_gate(void *cupti);
int watch_calls(void); /* gives CUPTI's result */
void stop_watching_calls(void);
void forget_calls(void); /* in a forked child, which must not call CUPTI */
/* Whether the job's calls have all ended in time. New ones then wait for `open_gate`. */
bool shut_gate(void);
void open_gate(void);
void hurry_gate(void); /* for good, since the job waits for the tracing to end */

/* sharing.c: dlsym, without this library's hook. */
void *symbol_in(void *handle, const char *name);
