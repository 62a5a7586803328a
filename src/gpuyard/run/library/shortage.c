#include "shortage.h"

#include "borrowing.h"
#include "clock.h"
#include "gate.h"
#include "lending.h"
#include "moves.h"

enum { PARKED_WITHIN_S = 5 }; /* its keeper looks at the device every second */

bool await_room(unsigned cap_refusals_before) {
    if (!is_borrowing()) return recall_memory();
    if (cap_refusals != cap_refusals_before || is_parked()) return false;
    for (double end = seconds() + PARKED_WITHIN_S; !gate_is_closed() && seconds() < end;)
        sleep_ns(10 * MS);
    return true;
}
