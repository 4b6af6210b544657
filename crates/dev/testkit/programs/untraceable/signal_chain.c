// Each signal comes as the last one's handler returns, for three seconds or more.
#include <time.h>

#include "../behaviours/check.h"

static time_t until;

static void on_signal(int signal, siginfo_t *details, void *context) {
    (void)details, (void)context;
    if (time(NULL) < until) raise(signal);
}

int main(void) {
    handle(SIGUSR1, on_signal, 0);
    until = time(NULL) + 4;
    raise(SIGUSR1);
    return ok();
}
