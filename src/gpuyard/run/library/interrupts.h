/* Ctrl-C and SIGTERM, while calls wait at the gate.
 *
 * A program such as Python only notes the signal, and acts once the call has returned. So the agent
 * is alerted too, and lets the calls go on in host memory.
 */
#pragma once

#include <stdbool.h>

/* Puts ours before the program's own handlers, or takes it away again. */
void heed_interrupts(bool heeds);

/* Since this was last asked. */
bool was_interrupted(void);
