#include "interrupts.h"

#include <signal.h>
#include <stdatomic.h>
#include <stddef.h>

#include "agent.h"

static const int numbers[] = {SIGINT, SIGTERM};
static struct sigaction theirs[NSIG];
static _Atomic bool interrupted;

static void ours(int number, siginfo_t *info, void *context) {
    interrupted = true;
    alert_agent();
    if (theirs[number].sa_flags & SA_SIGINFO)
        theirs[number].sa_sigaction(number, info, context);
    else
        theirs[number].sa_handler(number);
}

void heed_interrupts(bool heeds) {
    static bool heeding;
    for (size_t i = 0; heeds != heeding && i < sizeof numbers / sizeof *numbers; i++) {
        int number = numbers[i];
        struct sigaction now;
        sigaction(number, NULL, &now);
        bool is_ours = now.sa_sigaction == ours;
        if (is_ours && !heeds) sigaction(number, &theirs[number], NULL);
        if (is_ours || !heeds || now.sa_handler == SIG_DFL || now.sa_handler == SIG_IGN) continue;
        theirs[number] = now;
        now.sa_sigaction = ours;
        now.sa_flags |= SA_SIGINFO;
        sigaction(number, &now, NULL);
    }
    heeding = heeds;
}

bool was_interrupted(void) { return atomic_exchange(&interrupted, false); }
