// Waits for a timer's signals. Then, twice and over a second apart, their handler overruns its period.
#include <time.h>

#include "check.h"

static volatile int overruns;

static long now_us(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

static void on_wake(int signal, siginfo_t *details, void *context) { (void)signal, (void)details, (void)context; }

static void on_alarm(int signal, siginfo_t *details, void *context) {
    (void)signal, (void)details, (void)context;
    if (--overruns <= 0) return alarm_every(0);
    for (long until = now_us() + 1200; now_us() < until;) {}
}

int main(void) {
    handle(SIGALRM, on_wake, 0);
    alarm_every(20000);
    for (int wait = 0; wait < 11; wait++) pause();
    handle(SIGALRM, on_alarm, 0);
    for (unsigned burst = 0; burst < 2; burst++) {
        usleep(burst * 1100000);
        overruns = 50;
        alarm_every(1000);
        while (overruns > 0) {}
    }
    return ok();
}
