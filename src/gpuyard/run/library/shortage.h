/* Neither a lender nor a background job may run out of memory because of the other. */
#pragma once

#include <stdbool.h>

#include "caps.h"
#include "hooks.h"
#include "tally.h"

/* Waits for the borrowers to be parked; or in one of them, for its own parking. False if there is
 * no point in another try. */
bool await_room(unsigned cap_refusals_before);

/* An allocation, which passes the gate itself. It is tried again if it finds too little memory. */
#define WITH_ROOM(call)                                                               \
    ({                                                                                \
        unsigned before = cap_refusals;                                               \
        int first = (call);                                                           \
        tally_answer(first == OUT_OF_MEMORY && await_room(before) ? (call) : first);  \
    })
