/* What is in flight is bounded by its time, since one kernel can take as long as a thousand others.
 *
 * Each kind of launch is timed now and then. Their sum says when the GPU will be done, and events
 * in the job's streams, the marks, correct that. So a launch comes just before it is needed.
 */
#include "pacing.h"

#include <pthread.h>
#include <stdbool.h>
#include <string.h>

#include "borrowing.h"
#include "captures.h"
#include "clock.h"

/* A launch may always come this long before the GPU needs it, to cover a late end of the sleep. */
enum { LEAD_NS = 400 * US };
/* A kernel may itself wait for a later launch. So a mark is given up this long after it is due. */
enum { OVERDUE_NS = SECOND };
enum { KIND_BITS = 13, PLACES = 4, FIRST_TIMED = 2, TIMED_EVERY = 32, UNKNOWN_NS = 200 * US };
enum { MARKS = 64, MOST_UNMARKED = 32 };
static const int64_t LONGEST_NS = 5L * SECOND;

typedef struct {
    uint64_t key, uses;
    int64_t ns, last_ns;
} Timing;

/* `ns` is for all launches since the mark before. If `key` is set, the last of them is timed. */
struct Mark {
    Event reached, began, ended;
    uint64_t key;
    int64_t ns;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Timing timings[(1 << KIND_BITS) + PLACES];
static uint64_t last_kind;
static _Atomic int64_t done_at;
static bool is_unchecked;

/* The launches in flight, of the one context that is paced. */
static struct {
    Context context;
    Mark marks[MARKS];
    unsigned oldest, next, unmarked;
    int64_t marked_ns, unmarked_ns, oldest_since;
} flight;

/* One kernel serves problems of many sizes. The launch before it tells most of them apart. */
static uint64_t key_of(uint64_t kind) { return (kind + 3 * last_kind) * 0x9e3779b97f4a7c15u | 1; }

/* Its own, or else the least used of those whose place it could take. */
static Timing *timing_of(uint64_t key) {
    Timing *first = &timings[key >> (64 - KIND_BITS)], *least_used = first;
    for (Timing *one = first; one < first + PLACES; one++) {
        if (one->key == key) return one;
        if (one->uses < least_used->uses) least_used = one;
    }
    return least_used;
}

static bool is_full(void) { return flight.next - flight.oldest == MARKS; }

static void unlock(void) {
    allow_captures();
    pthread_mutex_unlock(&lock);
}

/* No thread waits for another here. A look at an event would make a capture fail. */
static bool try_lock(void) {
    if (!is_borrowing() || has_unknown_call || pthread_mutex_trylock(&lock)) return false;
    if (!forbid_captures()) {
        pthread_mutex_unlock(&lock);
        return false;
    }
    Context current = NULL;
    DRIVER(cuCtxGetCurrent)(&current);
    if (!flight.context) flight.context = current;
    if (current && current == flight.context) return true;
    unlock();
    return false;
}

/* The shorter of the last two, since a lender may have slowed one. */
static void learn(const Mark *mark, int64_t waited_ns) {
    Timing *timing = timing_of(mark->key);
    if (timing->key != mark->key) return;
    float ms = (float)waited_ns / MS;
    if (!waited_ns && DRIVER(cuEventElapsedTime)(&ms, mark->began, mark->ended)) return;
    int64_t ns = within(US, (int64_t)(ms * MS), LONGEST_NS);
    timing->ns = timing->last_ns && timing->last_ns < ns ? timing->last_ns : ns;
    timing->last_ns = ns;
}

/* What is left takes at most all of its time, and at least that of all after the oldest mark. */
static void check_marks(int64_t now) {
    for (; flight.oldest != flight.next; flight.oldest++, flight.oldest_since = now) {
        const Mark *mark = &flight.marks[flight.oldest % MARKS];
        int result = DRIVER(cuEventQuery)(mark->key ? mark->ended : mark->reached);
        int64_t waited_ns = result == NOT_READY ? now - flight.oldest_since + 1 : 0;
        if (waited_ns && waited_ns < mark->ns + OVERDUE_NS) break;
        if (mark->key) learn(mark, waited_ns);
        flight.marked_ns -= mark->ns;
    }
    int64_t most_ns = flight.marked_ns + flight.unmarked_ns;
    bool has_marks = flight.oldest != flight.next;
    int64_t least_ns = has_marks ? most_ns - flight.marks[flight.oldest % MARKS].ns : 0;
    done_at = within(now + least_ns, done_at, now + most_ns);
    is_unchecked = false;
}

/* By how much a launch of this kind would be too early. One whose like are in flight for the first
 * time waits for them, since they may be of any length. */
static int64_t earliness_ns(uint64_t kind, int64_t now) {
    const Timing *timing = timing_of(key_of(kind));
    bool is_known = timing->key == key_of(kind);
    int64_t room_ns = allowed_flight_ns(now) - (is_known ? timing->ns : UNKNOWN_NS);
    if (room_ns < LEAD_NS) room_ns = LEAD_NS;
    bool is_new = is_known && timing->uses >= FIRST_TIMED && !timing->last_ns;
    bool may_be_over = flight.marked_ns + flight.unmarked_ns > room_ns;
    if (is_unchecked || is_new || may_be_over || is_full()) check_marks(now);
    if (is_full() || (is_new && !timing->last_ns && flight.oldest != flight.next)) return US;
    return done_at - now - room_ns;
}

void await_pace(uint64_t kind) {
    for (int64_t began = 0; is_borrowing(); await_lenders()) {
        int64_t now = now_ns(), early_ns = done_at - now - allowed_flight_ns(now) - LEAD_NS;
        if (try_lock()) {
            early_ns = earliness_ns(kind, now);
            unlock();
        }
        if (early_ns <= 0) return;
        if (!began) began = now;
        int64_t least_ns = (now - began) / 16; /* ever more seldom, for what takes far too long */
        sleep_ns(within(least_ns, early_ns, least_ns + MS));
    }
}

static int record(Event *event, unsigned flags, Stream stream) {
    int result = *event ? 0 : DRIVER(cuEventCreate)(event, flags);
    return result ? result : DRIVER(cuEventRecord)(*event, stream);
}

Mark *before_launch(uint64_t kind, Stream stream) {
    if (!try_lock()) return NULL;
    if (is_full()) {
        unlock();
        return NULL;
    }
    uint64_t key = key_of(kind);
    last_kind = kind;
    Timing *timing = timing_of(key);
    if (timing->key != key) *timing = (Timing){.key = key, .ns = UNKNOWN_NS};
    Mark *mark = &flight.marks[flight.next % MARKS];
    bool is_timed = timing->uses++ < FIRST_TIMED || (timing->uses + (key >> 32)) % TIMED_EVERY == 0;
    mark->key = is_timed && !record(&mark->began, 0, stream) ? key : 0;
    mark->ns = timing->ns;
    return mark;
}

int after_launch(Mark *mark, Stream stream, int result) {
    if (!mark) return result;
    int64_t now = now_ns();
    if (!result) {
        done_at = (done_at > now ? done_at : now) + mark->ns;
        flight.unmarked_ns += mark->ns;
        flight.unmarked++;
    }
    int64_t apart_ns = within(LEAD_NS / 2, allowed_flight_ns(now) / 4, INT64_MAX);
    bool is_due = flight.unmarked == MOST_UNMARKED || flight.unmarked_ns >= apart_ns;
    if (!result && (mark->key || is_due)) {
        int failure = mark->key ? record(&mark->ended, 0, stream)
                                : record(&mark->reached, EVENT_WITHOUT_TIMING, stream);
        if (!failure) {
            if (flight.next++ == flight.oldest) flight.oldest_since = now;
            flight.marked_ns += mark->ns = flight.unmarked_ns;
            is_unchecked = true;
        }
        flight.unmarked_ns = flight.unmarked = 0;
    }
    unlock();
    return result;
}

void forget_pace(Context context) {
    if (!is_borrowing()) return;
    pthread_mutex_lock(&lock);
    if (context == flight.context) memset(&flight, 0, sizeof flight);
    pthread_mutex_unlock(&lock);
}
