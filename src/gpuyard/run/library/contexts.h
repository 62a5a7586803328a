/* The process's CUDA contexts, and whether they have work in flight. Hold the memory's lock. */
#pragma once

#include "driver.h"

/* The calling thread's, or the primary one beneath a green one. NULL if it has none. */
Context current_context(void);

/* Marks the work that each has been given so far. NOT_READY while a stream is captured. */
int mark_work(void);

/* 0 once all that was marked is done, and NOT_READY until then. */
int marked_work(void);

/* Makes one current, and gives a stream of it for copies. */
int stream_for_copies(Stream *stream);
