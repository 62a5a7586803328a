/* Keeping little of a background job's work in flight, since a lender must wait for all of that. */
#pragma once

#include <stdint.h>

#include "driver.h"

typedef struct Mark Mark;

/* Before the gate. Sleeps until what is in flight is nearly done. */
void await_pace(void);

/* Round the driver's call. `kind` tells apart launches that differ in kernel or shape. The second
 * passes the call's result on. */
Mark *before_launch(uint64_t kind, Stream stream);
int after_launch(Mark *mark, Stream stream, int result);

/* That context has ended, and its events with it. */
void forget_pace(Context context);
