// Signals that land anywhere find original addresses, and leave registers and flags as they were.
#include "check.h"
#include "mixer.h"

static volatile int signals, strangers;

static void on_alarm(int signal, siginfo_t *details, void *context) {
    (void)signal, (void)details;
    Dl_info module;
    strangers += !dladdr((void *)REGISTER(context, RIP), &module);
    signals++;
}

int main(void) {
    const uint64_t expected = mix(20000);
    handle(SIGALRM, on_alarm, SA_RESTART);
    alarm_every(1000);
    while (signals < 400) CHECK(mix(20000) == expected);
    alarm_every(0);
    CHECK(strangers == 0);
    return ok();
}
