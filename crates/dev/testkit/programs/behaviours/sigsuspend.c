// Signals are queued, delivered under a temporary mask, and nested.
#include "check.h"

static volatile int sum, inner;

static void on_inner(int signal, siginfo_t *details, void *context) {
    (void)signal, (void)details, (void)context;
    inner++;
}

static void on_queued(int signal, siginfo_t *details, void *context) {
    (void)signal, (void)context;
    CHECK(details->si_code == SI_QUEUE && details->si_pid == getpid());
    sum = sum * 10 + details->si_value.sival_int;
    raise(SIGUSR1);
}

int main(void) {
    sigset_t queued, none, now;
    sigemptyset(&none);
    sigemptyset(&queued);
    sigaddset(&queued, SIGRTMIN);
    sigprocmask(SIG_BLOCK, &queued, NULL);
    handle(SIGRTMIN, on_queued, 0);
    handle(SIGUSR1, on_inner, 0);
    for (int i = 1; i <= 3; i++) CHECK(sigqueue(getpid(), SIGRTMIN, (union sigval){.sival_int = i}) == 0);
    for (int i = 1; i <= 3; i++) CHECK(sigsuspend(&none) == -1 && inner == i);
    sigprocmask(SIG_BLOCK, NULL, &now);
    CHECK(sum == 123 && sigismember(&now, SIGRTMIN));
    return ok();
}
