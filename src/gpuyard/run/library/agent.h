/* The thread that tells the job's keeper whether this process works, and does as it says. */
#pragma once

#include <stdbool.h>

enum { JOB_PATH_BYTES = 108 }; /* as a socket's */

/* Of a file in the folder that the job shares with its keeper. False if there is none. */
bool job_path(char *path, const char *name);

/* Once CUDA has started. */
void start_agent(void);

/* One that gets none of the program's signals. False if it cannot be started. */
bool start_thread(void *(*run)(void *));

/* It can be called from a signal's handler. */
void alert_agent(void);

bool may_be_parked(void);
