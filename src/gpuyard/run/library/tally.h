/* What a run of `batch` does, in the file `tally` of its folder. run/tally.py has the layout too.
 * In any other job there is no such file, and these do nothing. */
#pragma once

#include <stddef.h>

void open_tally(void);
void tally_launch(void);

/* An allocation of `bytes` is about to be made, with which the run would hold `in_all`.
 * Call it before reading the cap: `batch` lowers that before it reads this. */
void tally_request(size_t bytes, size_t in_all);

/* The answer to that, which it passes on. */
int tally_answer(int result);

/* The cap that `batch` has set since the run began, or 0. */
size_t lowered_cap(void);
