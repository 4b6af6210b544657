// Running new code with all signals blocked leaves the mask and the handlers alone.
#include "check.h"

static void never(int signal, siginfo_t *details, void *context) {
    (void)signal, (void)details, (void)context;
    CHECK(0);
}

int main(void) {
    sigset_t all, now;
    struct sigaction action;
    handle(SIGTRAP, never, 0);
    handle(SIGSEGV, never, 0);
    sigfillset(&all);
    sigprocmask(SIG_SETMASK, &all, NULL);
    raise(SIGCONT);
    for (volatile int i = 0; i < 3000000; i++) CHECK(strtol("7", NULL, 10) == 7);
    sigprocmask(SIG_SETMASK, NULL, &now);
    CHECK(sigismember(&now, SIGTRAP) && sigismember(&now, SIGSEGV));
    CHECK(sigaction(SIGTRAP, NULL, &action) == 0 && action.sa_sigaction == never);
    CHECK(sigaction(SIGSEGV, NULL, &action) == 0 && action.sa_sigaction == never);
    CHECK(sigpending(&now) == 0 && sigismember(&now, SIGCONT));
    return ok();
}
