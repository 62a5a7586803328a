/* The process's CUDA contexts, and whether they have work in flight. Hold the memory's lock. */
#pragma once

#include <stdbool.h>

#include "driver.h"

/* The calling thread's, or the primary one beneath a green one. NULL if it has none. */
Context current_context(void);

/* Marks the work that each has been given so far, unless it `is_marked` already. Gives 0 once all
 * of that is done, and NOT_READY until then. Nothing can be marked while a stream is captured. */
int poll_work(bool *is_marked);

/* Makes one current, and gives a stream of it for copies. */
int stream_for_copies(Stream *stream);
