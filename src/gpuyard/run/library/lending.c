/* A thread follows each burst of work to its end, so the program need never synchronize. */
#include "lending.h"

#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "agent.h"
#include "blocks.h"
#include "captures.h"
#include "clock.h"
#include "contexts.h"
#include "gate.h"
#include "page.h"

/* A pause between two steps of a request is no idleness. So the sign stays for a few ticks more,
 * and a tick grows with the burst: they add a quarter to its length, and at most 3 ms. */
enum { QUIET_TICKS = 3, TICKS_IN_A_BURST = 12, LEAST_TICK_NS = 50 * US, MOST_TICK_NS = MS };
enum { FAILING_NS = 100 * MS, RECALL_LIMIT_S = 60 };

static Page *_Atomic page;
static _Atomic uint32_t *sign;
static _Atomic int is_watched, waits, recalls;
static pthread_mutex_t at_driver = PTHREAD_MUTEX_INITIALIZER;

void show_work(void) {
    Page *shown = page;
    if (!shown || is_watched || !shown->borrowers || atomic_exchange(&is_watched, 1)) return;
    *sign |= 1;
    syscall(SYS_futex, &is_watched, FUTEX_WAKE_PRIVATE, 1);
}

void begin_waiting(void) { waits++; }

int end_waiting(int result) {
    waits--;
    return result;
}

void greet_borrowers(void) {
    static bool had_some;
    Page *shown = page;
    bool has_some = shown && shown->borrowers;
    if (has_some && !had_some) show_work();
    had_some = has_some;
}

/* A context that keeps failing does no more work. */
static bool is_work_done(bool *is_marked, int64_t called_at) {
    int result = NOT_READY;
    pthread_mutex_lock(&at_driver);
    if (page && !has_unknown_call && try_lock_memory()) {
        result = poll_work(is_marked);
        unlock_memory();
    }
    pthread_mutex_unlock(&at_driver);
    return !result || (result != NOT_READY && now_ns() - called_at > FAILING_NS);
}

/* Gives the count of calls that are done. */
static uint64_t await_rest(Page *shown) {
    uint64_t calls = calls_so_far();
    int64_t began = now_ns(), called_at = began;
    bool is_marked = false;
    for (int quiet = 0; quiet < QUIET_TICKS && shown->borrowers;) {
        *sign = (*sign | 1) + 2;
        int64_t ticked = now_ns();
        sleep_ns(within(LEAST_TICK_NS, (ticked - began) / TICKS_IN_A_BURST, MOST_TICK_NS));
        if (!quiet) shown->worked_ns += now_ns() - ticked;
        if (calls_so_far() != calls || has_calls_inside() || waits) {
            calls = calls_so_far();
            called_at = now_ns();
            quiet = is_marked = false;
        } else if (quiet || is_work_done(&is_marked, called_at)) {
            quiet++;
        }
    }
    shown->burst_ns = (3 * shown->burst_ns + now_ns() - began) / 4;
    return calls;
}

/* A call is counted before it looks at `is_watched`, which is cleared before the count is looked
 * at. So one of the two sees the other. */
static void *watch_work(void *unused) {
    allow_calls_in_captures();
    for (Page *shown; (shown = page);) {
        while (!is_watched) syscall(SYS_futex, &is_watched, FUTEX_WAIT_PRIVATE, 0, NULL);
        uint64_t calls = await_rest(shown);
        *sign = (*sign | 1) + 1;
        is_watched = 0;
        if (calls_so_far() != calls && shown->borrowers)
            is_watched = 1;
        else
            syscall(SYS_futex, sign, FUTEX_WAKE, INT_MAX);
    }
    return unused;
}

void begin_lending(int file) {
    if (page) return;
    Page *mapped = mmap(NULL, sizeof *mapped, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (mapped == MAP_FAILED) return;
    sign = &mapped->signs[mapped->signs_taken++ % SIGNS];
    page = mapped;
    if (!start_thread(watch_work)) page = NULL;
}

void end_lending(bool in_fork) {
    if (!in_fork) pthread_mutex_lock(&at_driver);
    page = NULL;
    if (in_fork) at_driver = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    if (!in_fork) pthread_mutex_unlock(&at_driver);
}

size_t lent_bytes(void) {
    Page *shown = page;
    return shown ? shown->lent_bytes : 0;
}

bool recall_memory(void) {
    if (!lent_bytes()) return page; /* they may have left just now */
    recalls++;
    alert_agent();
    for (double end = seconds() + RECALL_LIMIT_S; lent_bytes() && seconds() < end;)
        sleep_ns(10 * MS);
    recalls--;
    return true;
}

bool is_recalling(void) { return recalls; }
