/* A soft slice's memory cap. MPS holds each process to it, and budget.c all of them together. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* 0 for a job that is on no soft slice. */
size_t cap_bytes(void);

/* Counts an allocation that is about to be made, unless the job would pass its cap. */
bool charge(size_t bytes);
void refund(size_t bytes);

/* The same for the process's first context, which has just been made and is current. */
bool charge_context(void);

/* What the job's other processes have of the cap. */
size_t others_bytes(void);

void leave_budget_in_fork(void);
