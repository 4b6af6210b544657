// Works under a timer that fires more often than a ptrace stop takes. With an argument, its handler may nest.
#include "../behaviours/check.h"
#include "../behaviours/mixer.h"

static void on_alarm(int signal, siginfo_t *details, void *context) { (void)signal, (void)details, (void)context; }

int main(int count, char **arguments) {
    (void)arguments;
    const uint64_t expected = mix(20000000);
    handle(SIGALRM, on_alarm, count > 1 ? SA_NODEFER : SA_RESTART);
    alarm_every(40);
    CHECK(mix(20000000) == expected);
    alarm_every(0);
    return ok();
}
