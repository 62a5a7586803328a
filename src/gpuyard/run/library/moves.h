/* Moving the process's memory to the host and back. Only the agent does so.
 *
 * Each gives the driver's result. After a failure all addresses are valid and hold their data.
 */
#pragma once

#include "blocks.h"

/* Makes a host copy's room for each block that lacks one. NOT_READY if that is over `allowed`. */
int pin_host_memory(size_t allowed_bytes);

/* Gives back the room of those that are not parked. */
void unpin_host_memory(void);

/* For these the gate must be closed, with no call inside and no work in flight. */
int move_to_host(void);
int move_to_device(void);

/* From the start of a move to the host, until one back has succeeded. */
bool is_parked(void);
void set_parked(bool parked);

/* For any thread, with the memory's lock. Charges the cap, and makes a block on the device; or on
 * the host, for an interrupted job that has passed the gate while it is parked. */
int create_block(Block **made, Kind kind, size_t bytes, const Properties *properties, Flags flags);
