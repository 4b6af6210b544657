// Takes a signal that comes just as a handler returns, and does so again over a second later.
#include "check.h"

static volatile int taken;

static void on_signal(int signal, siginfo_t *details, void *context) {
    (void)details, (void)context;
    if (++taken % 2) raise(signal);
}

int main(void) {
    handle(SIGUSR1, on_signal, 0);
    raise(SIGUSR1);
    usleep(1100000);
    raise(SIGUSR1);
    CHECK(taken == 4);
    return ok();
}
