/* The gate that each call passes which gives the GPU work or touches its memory. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* Waits while the gate is closed, or a lender works. `leave` passes the call's result on. */
void enter(void);
int leave(int result);

void close_gate(void);
void open_gate(void);
bool gate_is_closed(void);

uint64_t calls_so_far(void);
bool has_calls_inside(void);
bool has_calls_waiting(void);
