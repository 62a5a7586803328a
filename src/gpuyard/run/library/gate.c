#include "gate.h"

#include <limits.h>
#include <linux/futex.h>
#include <stddef.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "agent.h"
#include "borrowing.h"
#include "lending.h"

static _Atomic int closed, waiting;
static _Atomic uint64_t entered, left;

/* A call counts itself before it looks at the gate, and the agent closes the gate before it looks
 * at the count. So one of the two sees the other. */
void enter(void) {
    await_lenders();
    for (entered++; closed; entered++) {
        waiting++;
        left++;
        alert_agent();
        while (closed) syscall(SYS_futex, &closed, FUTEX_WAIT_PRIVATE, 1, NULL);
        waiting--;
        await_lenders();
    }
    show_work();
}

int leave(int result) {
    left++;
    return result;
}

void close_gate(void) { closed = 1; }

void open_gate(void) {
    closed = 0;
    syscall(SYS_futex, &closed, FUTEX_WAKE_PRIVATE, INT_MAX);
}

bool gate_is_closed(void) { return closed; }

uint64_t calls_so_far(void) { return entered; }

bool has_calls_inside(void) {
    uint64_t done = left;
    return entered != done;
}

bool has_calls_waiting(void) { return waiting; }
