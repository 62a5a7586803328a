/* The connection to gpuyard. It names a libcupti, and then asks for windows, each by its length.
 * A length of 0 ends a window early. */
#define _GNU_SOURCE
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

#include "tracer.h"

enum { PATIENCE_S = 5, MOST_TEXT_BYTES = 4096 };

/* What atexit and pthread_atfork call. Those two are not in the shared libc. */
int __cxa_atexit(void (*)(void *), void *, void *);
int __register_atfork(void (*)(void), void (*)(void), void (*)(void), void *);

static pthread_mutex_t at_work = PTHREAD_MUTEX_INITIALIZER;
static struct sockaddr_un address = {.sun_family = AF_UNIX};
static socklen_t address_bytes;
static _Atomic int gpuyard = -1;
static _Atomic bool has_ended, is_taken;

/* A job may close every descriptor, and then get this number for a file of its own. */
static bool is_ours(int connection) {
    struct sockaddr_un peer;
    socklen_t bytes = sizeof peer;
    if (getpeername(connection, (struct sockaddr *)&peer, &bytes)) return false;
    return bytes == address_bytes && !memcmp(&peer, &address, bytes);
}

void tell(MessageKind kind, const void *head, size_t head_bytes, const char *text) {
    uint64_t first = kind;
    struct iovec parts[] = {{&first, sizeof first},
                            {(void *)head, head_bytes},
                            {(void *)text, strnlen(text, MOST_TEXT_BYTES)}};
    int to = gpuyard;
    if (!is_ours(to)) return;
    /* A window with a part missing would show the GPU as idle. */
    if (sendmsg(to, &(struct msghdr){.msg_iov = parts, .msg_iovlen = 3}, MSG_NOSIGNAL) < 0)
        shutdown(to, SHUT_RDWR);
}

static void hang_up(void) {
    int connection = gpuyard;
    gpuyard = -1;
    if (is_ours(connection)) close(connection);
}

/* The caller may hold the loader's lock, for which CUPTI may be waiting on the other thread. */
static void end_for_good(void *unused) {
    struct timespec limit;
    if (has_ended) return;
    hurry_gate();
    clock_gettime(CLOCK_REALTIME, &limit);
    limit.tv_sec += PATIENCE_S;
    bool has_lock = !pthread_mutex_timedlock(&at_work, &limit);
    has_ended = true;
    if (!has_lock) return;
    end_cupti();
    pthread_mutex_unlock(&at_work);
    (void)unused;
}

void step_aside(void) {
    end_for_good(NULL);
    if (!is_taken) tell(TAKEN, NULL, 0, "");
    is_taken = true;
}

static void in_fork(void) {
    has_ended = true;
    forget_calls();
    hang_up();
}

static void *serve(void *connection) {
    struct pollfd orders = {(int)(intptr_t)connection, POLLIN, 0};
    for (int32_t window_ms = 0;;) {
        bool has_order = poll(&orders, 1, window_ms ? window_ms : -1) > 0;
        window_ms = 0;
        bool has_gone = !is_ours(orders.fd) ||
                        (has_order && recv(orders.fd, &window_ms, sizeof window_ms, 0) <= 0);
        pthread_mutex_lock(&at_work);
        bool obeys = !has_ended && gpuyard == orders.fd;
        if (obeys) close_window();
        if (obeys && has_gone) end_cupti();
        const char *failure = obeys && window_ms ? open_window() : NULL;
        if (failure) tell(FAILED, NULL, 0, failure);
        if (has_gone && gpuyard == orders.fd) hang_up();
        pthread_mutex_unlock(&at_work);
        if (has_gone) return NULL;
    }
}

/* Anyone can take an abstract socket's name once gpuyard has gone, and it names code to load. */
static int call_gpuyard(const char *name) {
    size_t length = strnlen(name, sizeof address.sun_path - 1);
    memcpy(address.sun_path + 1, name, length);
    address_bytes = offsetof(struct sockaddr_un, sun_path) + 1 + length;
    struct ucred peer;
    struct timeval patience = {PATIENCE_S, 0};
    int connection = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    setsockopt(connection, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience);
    setsockopt(connection, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
    if (connect(connection, (struct sockaddr *)&address, address_bytes) ||
        getsockopt(connection, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer}) ||
        (peer.uid && peer.uid != geteuid())) {
        close(connection);
        return -1;
    }
    prctl(PR_SET_PTRACER, peer.pid); /* so that Yama lets its py-spy read this process */
    return connection;
}

static void start_thread(int connection) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    if (!pthread_create(&thread, NULL, serve, (void *)(intptr_t)connection)) pthread_detach(thread);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

/* A job under `profile --lines` may record a block of its own. */
static void leave_earlier_recording(void) {
    pthread_mutex_lock(&at_work);
    if (gpuyard >= 0 && !has_ended) {
        end_cupti();
        tell(TAKEN, NULL, 0, "");
        gpuyard = -1;
    }
    pthread_mutex_unlock(&at_work);
}

/* `gpuyard.record` calls this in its own process, once for each recording. */
EXPORTED void gpuyard_trace(const char *name) {
    static _Atomic int starts;
    char path[MOST_TEXT_BYTES] = "";
    leave_earlier_recording();
    int connection = gpuyard = call_gpuyard(name);
    if (connection < 0) return;
    bool goes_on = recv(connection, path, sizeof path - 1, 0) > 0;
    const char *failure = goes_on && !has_ended ? load_cupti(path) : NULL;
    pthread_mutex_lock(&at_work);
    if (goes_on && !failure && !has_ended) failure = begin_cupti();
    pthread_mutex_unlock(&at_work);
    if (failure) tell(FAILED, NULL, 0, failure);
    if (is_taken) tell(TAKEN, NULL, 0, "");
    if (!goes_on || failure || has_ended) {
        hang_up();
        return;
    }
    start_thread(connection);
    if (starts++) return;
    __register_atfork(NULL, NULL, in_fork, NULL);
    __cxa_atexit(end_for_good, NULL, NULL); /* after CUPTI's own, so it runs before that */
}

/* The driver calls this in cuInit, for the library in CUDA_INJECTION64_PATH. */
EXPORTED int InitializeInjection(void) {
    static _Atomic int calls;
    const char *name = getenv("GPUYARD_TRACE");
    if (name && !calls++) gpuyard_trace(name);
    return 1;
}
