#include "agent.h"

#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "blocks.h"
#include "borrowing.h"
#include "captures.h"
#include "clock.h"
#include "gate.h"
#include "lending.h"
#include "moves.h"
#include "parking.h"

enum { TICK_MS = 100, QUICK_TICK_MS = 20, QUICK_FOR_S = 1 };

/* What atexit and pthread_atfork call. Those two are not in the shared libc. */
int __cxa_atexit(void (*)(void *), void *, void *);
int __register_atfork(void (*)(void), void (*)(void), void (*)(void), void *);

static struct sockaddr_un keeper_address = {.sun_family = AF_UNIX};
static _Atomic int keeper = -1, alerts = -1;
static _Atomic bool parks, has_ended;
static pthread_mutex_t at_work = PTHREAD_MUTEX_INITIALIZER;
static Report told;

bool job_path(char *path, const char *name) {
    const char *folder = getenv("GPUYARD_JOB_FOLDER");
    return folder && snprintf(path, JOB_PATH_BYTES, "%s/%s", folder, name) < JOB_PATH_BYTES;
}

bool may_be_parked(void) { return parks; }

void alert_agent(void) {
    int error = errno;
    eventfd_write(alerts, 1);
    errno = error;
}

static void hang_up(void) {
    int gone = keeper;
    keeper = -1;
    if (gone >= 0) close(gone);
}

static void call_keeper(void) {
    keeper = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    if (connect(keeper, (struct sockaddr *)&keeper_address, sizeof keeper_address)) hang_up();
    told = (Report){.is_answer = true}; /* unlike any that `tell` compares it with */
}

static void tell(bool is_answer, int result) {
    Report now = current_report();
    if (keeper < 0 || (!is_answer && !memcmp(&now, &told, sizeof now))) return;
    told = now;
    now.is_answer = is_answer;
    now.result = (uint32_t)result;
    if (send(keeper, &now, sizeof now, MSG_NOSIGNAL) < 0) hang_up();
}

static void hear_keeper(void) {
    Order order;
    _Alignas(struct cmsghdr) char space[CMSG_SPACE(MOST_LENDERS * sizeof(int))];
    struct msghdr message = {.msg_iov = &(struct iovec){&order, sizeof order}, .msg_iovlen = 1,
                             .msg_control = space, .msg_controllen = sizeof space};
    if (recvmsg(keeper, &message, MSG_CMSG_CLOEXEC) != sizeof order) {
        hang_up();
        return;
    }
    struct cmsghdr *enclosed = CMSG_FIRSTHDR(&message);
    const int *files = enclosed ? (int *)CMSG_DATA(enclosed) : NULL;
    int count = enclosed ? (int)((enclosed->cmsg_len - CMSG_LEN(0)) / sizeof *files) : 0;
    if (order.verb == BORROW)
        begin_borrowing(files, count);
    else if (order.verb != LEND)
        tell(true, obey(order));
    else if (count)
        begin_lending(files[0]);
    for (int i = 0; i < count; i++) close(files[i]);
}

static void *serve(void *unused) {
    allow_calls_in_captures();
    for (double ticked = 0, worked = 0;;) {
        pthread_mutex_lock(&at_work);
        if (has_ended) break;
        if (keeper < 0) call_keeper(); /* its deputy may have taken over */
        if (keeper < 0 && has_calls_waiting()) obey((Order){.verb = WAKE});
        /* Another job may wait for this one to fall idle. */
        if (told.busy && !told.waits) worked = seconds();
        int tick_ms = parks && seconds() - worked < QUICK_FOR_S ? QUICK_TICK_MS : TICK_MS;
        if (seconds() - ticked >= tick_ms / 1e3) {
            watch();
            ticked = seconds();
        }
        tend_gate();
        greet_borrowers();
        tell(false, 0);
        pthread_mutex_unlock(&at_work);
        struct pollfd sources[] = {{alerts, POLLIN, 0}, {keeper, POLLIN, 0}};
        eventfd_t count;
        poll(sources, 2, tick_ms);
        pthread_mutex_lock(&at_work);
        /* A program that closes every descriptor has closed ours too. */
        if (sources[0].revents && eventfd_read(alerts, &count)) alerts = -1;
        if (sources[1].revents && !has_ended) hear_keeper();
        pthread_mutex_unlock(&at_work);
    }
    pthread_mutex_unlock(&at_work);
    return unused;
}

/* The driver is about to shut down, which no move must overlap. What is parked stays so. */
static void at_exit(void *unused) {
    (void)unused;
    if (has_ended) return;
    pthread_mutex_lock(&at_work);
    has_ended = true;
    end_lending(false);
    end_borrowing();
    open_gate();
    pthread_mutex_unlock(&at_work);
}

/* CUDA refuses a fork's calls. They must get as far as the driver, to hear that. */
static void in_fork(void) {
    has_ended = true;
    parks = false;
    hang_up();
    forget_memory_in_fork();
    end_lending(true);
    end_borrowing();
    open_gate();
}

bool start_thread(void *(*run)(void *)) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    bool has_started = !pthread_create(&thread, NULL, run, NULL);
    if (has_started) pthread_detach(thread);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return has_started;
}

static void start(void) {
    if (!job_path(keeper_address.sun_path, "keeper")) return;
    find_driver_calls();
    Obstacle lasting = lasting_obstacle();
    alerts = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    /* The job may be parked already, so a new process asks before its first call. */
    const char *wanted = getenv("GPUYARD_PARKS");
    if (wanted && *wanted) {
        close_gate();
        set_parked(true);
    }
    parks = gate_is_closed() && !lasting;
    begin_watching(lasting);
    __register_atfork(NULL, NULL, in_fork, NULL);
    __cxa_atexit(at_exit, NULL, NULL);
    if (!start_thread(serve)) obey((Order){.verb = WAKE});
}

void start_agent(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start);
}
