/* A library with one function, which spins in another that shows who asked for that. */
#include <time.h>

#define KEPT __attribute__((noipa))

static long now_us(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

static inline __attribute__((always_inline)) void spin(long length_us) {
    for (long end_us = now_us() + length_us; now_us() < end_us;)
        for (volatile int turn = 0; turn < 100; turn++) continue;
}

KEPT void turn_of_one(long length_us) { spin(length_us); }
KEPT void turn_of_two(long length_us) { spin(length_us + 0); }

int take_turn(int which, int length_us) {
    (which ? turn_of_two : turn_of_one)(length_us);
    return which;
}
