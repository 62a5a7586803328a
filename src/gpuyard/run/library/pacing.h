/* Keeping little of a background job's work in flight, since a lender must wait for all of that. */
#pragma once

#include <stdint.h>

#include "driver.h"

typedef struct Mark Mark;

/* Before the gate. Sleeps until there is room in flight for a launch of this `kind`, which tells
 * apart those that differ in kernel or shape. */
void await_pace(uint64_t kind);

/* Round the driver's call. The second passes its result on. */
Mark *before_launch(uint64_t kind, Stream stream);
int after_launch(Mark *mark, Stream stream, int result);

/* That context has ended, and its events with it. */
void forget_pace(Context context);
