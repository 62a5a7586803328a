/* Stream captures. Waiting for a context's work, from any thread, would make one fail. */
#pragma once

#include <stdbool.h>

/* Round the driver's call that begins one. The second passes its result on. */
void before_capture(void);
int began_capture(int result);

/* Keeps any from beginning until `allow_captures`. False if one is under way. */
bool forbid_captures(void);
void allow_captures(void);
