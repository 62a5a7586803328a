/* A background job's side of the gate: its calls wait while a lender works. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum { MOST_LENDERS = 64 };

/* From the jobs with the pages in these files, in place of any before. There may be none. */
void begin_borrowing(const int *files, int count);
void end_borrowing(void);
bool is_borrowing(void);

void await_lenders(void);

/* For how long calls have been waiting, if any are. */
int64_t held_back_ns(void);

/* An interrupted job must get to stop, or save its work. */
void ignore_lenders_for(int64_t ns);

/* How much work may be in flight now. */
int64_t allowed_flight_ns(int64_t now);
