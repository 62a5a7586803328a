#include "parking.h"

#include <unistd.h>

#include "agent.h"
#include "blocks.h"
#include "borrowing.h"
#include "clock.h"
#include "contexts.h"
#include "gate.h"
#include "interrupts.h"
#include "lending.h"
#include "moves.h"

static const double WORK_LIMIT_S = 10, IDLE_WORK_LIMIT_S = 0.05;
static const double INTERRUPT_LIMIT_S = 10, INTERRUPT_QUIET_S = 1, SURVEY_EVERY_S = 1;

enum { LONG_HELD_NS = 200 * MS };

static Report report;
static Obstacle lasting_one;
static bool has_fault, is_marked, is_stale, has_room;
static uint64_t calls_seen, drops_seen;
static double worked_at, surveyed_at, let_through_at;

void begin_watching(Obstacle lasting) {
    lasting_one = lasting;
    report.busy = true;
    has_room = !gate_is_closed();
}

static void survey_now(void) {
    lock_memory();
    survey(&report);
    unlock_memory();
    surveyed_at = seconds();
}

static bool has_new_calls(void) {
    return calls_so_far() != calls_seen || has_calls_inside() || has_calls_waiting() ||
           held_back_ns();
}

static bool is_work_done(void) {
    if (!try_lock_memory()) return false;
    int result = poll_work(&is_marked);
    if (!result && !has_new_calls()) drop_freed_blocks(NULL, UINT64_MAX);
    unlock_memory();
    has_fault = result && result != NOT_READY;
    return result != NOT_READY;
}

void watch(void) {
    bool was_busy = report.busy;
    if (has_new_calls()) {
        calls_seen = calls_so_far();
        report.busy = true;
        is_marked = false;
    } else if (report.busy) {
        /* A capture that was begun by an unknown call would not survive a look at the work. */
        report.busy = lasting_one != OLD_DRIVER && !has_unknown_call && !is_work_done();
    }
    if (report.busy) worked_at = seconds();
    bool is_due = !report.busy || seconds() - surveyed_at > SURVEY_EVERY_S;
    is_stale |= was_busy || drops_seen != blocks_dropped;
    if (may_be_parked() && is_stale && is_due && try_lock_memory()) {
        survey(&report);
        drops_seen = blocks_dropped;
        unlock_memory();
        surveyed_at = seconds();
        is_stale = false;
    }
}

/* Closes the gate, and waits until the GPU has done all that it was given. */
static int come_to_rest(double limit_s) {
    close_gate();
    bool marked = false;
    for (double end = seconds() + limit_s; seconds() < end; usleep(200)) {
        if (has_calls_inside() || !try_lock_memory()) continue;
        int result = poll_work(&marked);
        if (!result) drop_freed_blocks(NULL, UINT64_MAX);
        unlock_memory();
        if (!marked || result != NOT_READY) return result; /* a capture cannot end meanwhile */
    }
    return NOT_READY;
}

/* The keeper answers a failure with WAKE, so the gate may stay closed. */
static int park(bool only_if_idle, size_t allowed_bytes) {
    survey_now();
    if (current_report().obstacle) return NOT_SUPPORTED;
    if (only_if_idle && (report.busy || has_new_calls())) return NOT_READY;
    int result = pin_host_memory(allowed_bytes);
    if (result) return result;
    if (only_if_idle && has_new_calls()) return NOT_READY;
    has_room = false;
    let_through_at = 0;
    result = come_to_rest(only_if_idle ? IDLE_WORK_LIMIT_S : WORK_LIMIT_S);
    return result ? result : move_to_host();
}

/* After a fault of the GPU's nothing can move, and the job must get to see its own errors. */
static int wake(void) {
    report.busy |= has_calls_waiting();
    int result = is_parked() ? come_to_rest(WORK_LIMIT_S) : 0;
    if (!result && is_parked()) result = move_to_device();
    if (result == OUT_OF_MEMORY) return result;
    if (result == NOT_READY) { /* interrupted calls have begun what only more calls can end */
        let_through_at = seconds();
    } else {
        has_room = true;
        let_through_at = 0;
        has_fault = result;
        set_parked(false);
    }
    open_gate();
    return result;
}

int obey(Order order) {
    int result = 0;
    if (order.verb == PARK || order.verb == PARK_IF_IDLE) {
        result = park(order.verb == PARK_IF_IDLE, order.allowed_bytes);
        if (result == OUT_OF_MEMORY) unpin_host_memory();
        survey_now();
    } else if (order.verb == WAKE) {
        result = wake();
    } else if (order.verb == PIN) {
        result = pin_host_memory(order.allowed_bytes);
        survey_now();
    } else if (order.verb == UNPIN) {
        unpin_host_memory();
        survey_now();
    } else if (order.verb == LET_THROUGH) {
        let_through_at = 0;
        open_gate();
    }
    return result;
}

void tend_gate(void) {
    double now = seconds();
    bool is_interrupted = was_interrupted();
    if (is_interrupted && held_back_ns()) ignore_lenders_for(INTERRUPT_LIMIT_S * SECOND);
    if (is_interrupted && gate_is_closed()) {
        let_through_at = worked_at = now;
        open_gate();
    }
    bool is_over = now - worked_at > INTERRUPT_QUIET_S || now - let_through_at > INTERRUPT_LIMIT_S;
    if (let_through_at && is_over) {
        let_through_at = 0;
        close_gate();
    }
    heed_interrupts((gate_is_closed() && has_calls_waiting()) || held_back_ns() > LONG_HELD_NS);
}

Report current_report(void) {
    Report now = report;
    now.closed = !has_room;
    now.waits = gate_is_closed() && has_calls_waiting();
    now.recalls = is_recalling();
    if (has_fault) now.obstacle = FAULT;
    if (has_unknown_call) now.obstacle = NEW_CUDA;
    if (lasting_one) now.obstacle = lasting_one;
    return now;
}
