/* Busy work measured in CPU time, so that tests get their samples on a loaded machine too. */
#pragma once
#include <stdint.h>
#include <time.h>

/* Keeps a function, and its name, out of the optimiser's hands. */
#define FRAME __attribute__((noipa))
/* After a call, stops it from becoming a jump. */
#define NO_TAIL_CALL() __asm__ volatile("")

static inline double clock_ms(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return (double)now.tv_sec * 1e3 + (double)now.tv_nsec / 1e6;
}

static inline double cpu_ms(void) { return clock_ms(CLOCK_THREAD_CPUTIME_ID); }

static inline void sleep_ms(long ms) {
    struct timespec time = {ms / 1000, ms % 1000 * 1000000};
    nanosleep(&time, 0);
}

/* About a third of a millisecond. A macro, so that the time is the enclosing function's own. */
#define WORK()                                                                                     \
    for (uint64_t step = 0, value = 1; step < 300000; step++) {                                    \
        value = value * 6364136223846793005u + step;                                               \
        __asm__ volatile("" : "+r"(value));                                                        \
    }

#define SPIN(ms)                                                                                   \
    for (double until = cpu_ms() + (ms); cpu_ms() < until;)                                        \
    WORK()
