// A call that a signal interrupts is repeated or fails, as the handler's flags say.
#include "check.h"

static int ends[2];
static volatile int alarms;

static void on_alarm(int signal, siginfo_t *details, void *context) {
    (void)signal, (void)details, (void)context;
    if (++alarms == 3) CHECK(write(ends[1], "x", 1) == 1);
}

int main(void) {
    char byte = 0;
    struct timespec minute = {60, 0}, left = {0, 0};
    CHECK(pipe(ends) == 0);
    handle(SIGALRM, on_alarm, SA_RESTART);
    alarm_every(20000);
    CHECK(read(ends[0], &byte, 1) == 1 && byte == 'x');
    CHECK(nanosleep(&minute, &left) == -1 && errno == EINTR && left.tv_sec > 30);
    handle(SIGALRM, on_alarm, 0);
    CHECK(read(ends[0], &byte, 1) == -1 && errno == EINTR);
    return ok();
}
