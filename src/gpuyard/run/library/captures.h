/* Stream captures. Waiting for a context's work, from any thread, would make one fail. */
#pragma once

#include <stdbool.h>

/* Round the driver's call that begins one. The second passes its result on. */
void before_capture(void *stream);
int began_capture(void *stream, int result);

/* Those of a context that has ended. */
void forget_captures(void *context);

/* Keeps any from beginning until `allow_captures`. False if one is under way. */
bool forbid_captures(void);
void allow_captures(void);

/* For a thread of this library, whose calls a capture in another thread would forbid. */
void allow_calls_in_captures(void);
