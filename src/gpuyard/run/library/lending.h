/* A lender's side of the gate: it shows when it works, and takes back the memory that it needs. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "hooks.h"

/* On the page in this file. */
void begin_lending(int file);

/* Before the driver shuts down, or in a fork. */
void end_lending(bool in_fork);

/* For each call, once it is counted at the gate. */
void show_work(void);

size_t lent_bytes(void);

/* Has the borrowers parked, and waits for that. False in a process that does not lend. */
bool recall_memory(void);
bool is_recalling(void);

/* An allocation, tried again without the borrowers if it finds too little memory. */
#define RECALLING(call)                                                    \
    ({                                                                     \
        int first = (call);                                                \
        first == OUT_OF_MEMORY && recall_memory() ? (call) : first;        \
    })
