/* A lender's side of the gate: it shows when it works, and takes back the memory that it needs. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* On the page in this file. */
void begin_lending(int file);

/* Before the driver shuts down, or in a fork. */
void end_lending(bool in_fork);

/* For each call, once it is counted at the gate. */
void show_work(void);

/* Round a call that waits for the GPU. The second passes its result on. */
void begin_waiting(void);
int end_waiting(int result);

/* At each tick. Work is shown only while there are borrowers, so the first has missed some. */
void greet_borrowers(void);

size_t lent_bytes(void);

/* Has the borrowers parked, and waits for that. False in a process that does not lend. */
bool recall_memory(void);
bool is_recalling(void);
