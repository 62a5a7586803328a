#include "borrowing.h"

#include <errno.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "clock.h"
#include "page.h"

enum { STANDS_STILL_NS = 300 * MS, AT_REST_AFTER_NS = 2 * SECOND };

/* A lender waits for what is in flight, so that is a small part of its requests' length. With too
 * little, the GPU waits for Python. Without a lender, it only bounds the wait to park the job. */
enum { FLIGHTS_IN_A_BURST = 20, MOST_FLIGHT_NS = 3 * MS };
enum { FLIGHT_AT_REST_NS = 10 * MS, FLIGHT_ALONE_NS = 200 * MS };

/* Its page is never unmapped, only replaced, since another thread may be reading it. */
typedef struct {
    const Page *_Atomic page;
    _Atomic uint32_t passed[SIGNS]; /* what each sign read when calls were last let past it */
} Lender;

static Lender lenders[MOST_LENDERS];
static _Atomic int lender_count, held;
static _Atomic bool borrows;
static _Atomic int64_t worked_at, held_from, ignored_until;

void begin_borrowing(const int *files, int count) {
    int mapped = lender_count = 0;
    for (int i = 0; i < count; i++) {
        void *before = (void *)lenders[mapped].page;
        int flags = MAP_SHARED | (before ? MAP_FIXED : 0);
        void *page = mmap(before, sizeof(Page), PROT_READ, flags, files[i], 0);
        if (page != MAP_FAILED) lenders[mapped++].page = page;
    }
    worked_at = now_ns();
    lender_count = mapped;
    borrows = true;
}

void end_borrowing(void) { borrows = lender_count = 0; }

bool is_borrowing(void) { return borrows; }

/* Sleeps until it is taken down. False if it stands still instead. */
static bool await_sign(const _Atomic uint32_t *sign, uint32_t value) {
    int error = errno;
    struct timespec limit = {0, STANDS_STILL_NS};
    bool is_over = syscall(SYS_futex, sign, FUTEX_WAIT, value, &limit) && errno == ETIMEDOUT;
    errno = error;
    return !is_over || *sign != value;
}

/* Waits at the first sign that is up, if there is one. */
static bool met_a_sign(bool is_first) {
    for (Lender *lender = lenders; lender < lenders + lender_count; lender++)
        for (uint32_t i = 0; i < SIGNS && i < lender->page->signs_taken; i++) {
            uint32_t value = lender->page->signs[i];
            if (value == lender->passed[i]) continue;
            worked_at = now_ns();
            bool is_up = value % 2 && worked_at > ignored_until;
            if (is_up && is_first && !held++) held_from = worked_at;
            if (!is_up || !await_sign(&lender->page->signs[i], value)) lender->passed[i] = value;
            if (is_up) return true;
        }
    return false;
}

void await_lenders(void) {
    if (!lender_count || !met_a_sign(true)) return;
    while (met_a_sign(false)) continue;
    held--;
}

int64_t held_back_ns(void) { return held ? within(1, now_ns() - held_from, INT64_MAX) : 0; }

void ignore_lenders_for(int64_t ns) { ignored_until = now_ns() + ns; }

int64_t allowed_flight_ns(int64_t now) {
    if (!lender_count) return FLIGHT_ALONE_NS;
    if (now - worked_at > AT_REST_AFTER_NS) return FLIGHT_AT_REST_NS;
    int64_t allowed_ns = MOST_FLIGHT_NS;
    for (Lender *lender = lenders; lender < lenders + lender_count; lender++)
        allowed_ns = within(0, lender->page->burst_ns / FLIGHTS_IN_A_BURST, allowed_ns);
    return allowed_ns;
}
