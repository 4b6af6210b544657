// The vDSO works.
#include "check.h"
#include <sched.h>
#include <time.h>

int main(void) {
    struct timespec before, between, after;
    CHECK(clock_gettime(CLOCK_MONOTONIC, &before) == 0);
    CHECK(syscall(SYS_clock_gettime, CLOCK_MONOTONIC, &between) == 0);
    CHECK(clock_gettime(CLOCK_MONOTONIC, &after) == 0 && sched_getcpu() >= 0);
    CHECK(before.tv_sec <= between.tv_sec && between.tv_sec <= after.tv_sec);
    return ok();
}
