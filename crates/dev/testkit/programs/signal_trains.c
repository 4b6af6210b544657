/* Takes signals that follow each other at once, and prints how often `leaf` ran. */
#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <unistd.h>

#define KEPT __attribute__((noipa))

static char page[4096] __attribute__((aligned(4096)));
static volatile long ticks, until, calls;

/* It stops the timer, which may leave the program no time to. */
KEPT void on_tick(int number) {
    if (number == SIGALRM && ++ticks >= until) alarm(0);
}

/* The signal that it raises is blocked until it returns. */
KEPT void on_fault(int number) {
    (void)number;
    mprotect(page, sizeof page, PROT_READ);
    raise(SIGUSR1);
}

/* Its first instruction is the one that faults. */
KEPT int touch(const volatile char *byte) { return *byte; }

KEPT void leaf(void) { calls++; }

int main(void) {
    struct sigaction fault = {.sa_handler = on_fault};
    sigaddset(&fault.sa_mask, SIGUSR1);
    sigaction(SIGSEGV, &fault, NULL);
    signal(SIGUSR1, on_tick), signal(SIGALRM, on_tick);
    for (int round = 0; round < 100; round++) {
        mprotect(page, sizeof page, PROT_NONE);
        touch(page);
    }
    /* About as often as a traced program can take them, so that they also land in the restorer. */
    for (int period_us = 50; period_us < 400; period_us += 10) {
        until = ticks + 40;
        setitimer(ITIMER_REAL, &(struct itimerval){{0, period_us}, {0, period_us}}, NULL);
        while (ticks < until) leaf();
    }
    printf("%ld\n", calls);
}
