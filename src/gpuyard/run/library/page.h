/* The page on which a lending job shows that it works. run/lending/page.py makes it.
 *
 * Borrowers can only read it. A lender takes no lock on it, so none of them can hold it up.
 */
#pragma once

#include <stdint.h>

enum { SIGNS = 32 };

/* Each process has a sign, which is odd while it works. It then keeps counting up, so one that
 * stands still is that of a process that has crashed or is stopped. */
typedef struct {
    _Atomic uint64_t lent_bytes; /* that borrowers would give back to a job without a cap */
    _Atomic uint32_t borrowers, signs_taken;
    _Atomic uint32_t signs[SIGNS];
    _Atomic int64_t burst_ns, worked_ns; /* lately at a stretch, and in all */
} Page;
