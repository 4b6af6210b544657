/* sharing LAYOUT (plain | atomic) MS: two threads, each on a CPU of its own, update counters until
 * they have been running side by side for MS.
 *
 * false   their counters are on one line       padded  on two
 * true    they have one counter between them   read    they only read it
 * turns   as false, but only one at a time, while the other spins on its own data
 */
#define _GNU_SOURCE
#include "../spin.h"
#include <pthread.h>
#include <sched.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

enum { TURN_MS = 20, BATCH_MS = 1 };

_Alignas(128) volatile uint64_t counters[32];
static const char *layout;
static bool is_atomic;
static double wanted_ms;
/* For each batch of the clock, which threads ran for nearly all of it. */
static _Alignas(128) unsigned char ran[1 << 13][2];
static double start_ms;

FRAME void add_plainly(volatile uint64_t *counter) {
    for (int round = 0; round < 20000; round++)
        *counter += 1; /* the plain write */
}

FRAME void add_atomically(volatile uint64_t *counter) {
    for (int round = 0; round < 5000; round++)
        __atomic_fetch_add(counter, 1, __ATOMIC_RELAXED); /* the atomic write */
}

FRAME void only_read(const volatile uint64_t *counter) {
    for (uint64_t round = 0, offset = 0; round < 20000; round++)
        offset = counter[offset];
}

static void keep_to_own_cpu(size_t which) {
    cpu_set_t allowed, own;
    sched_getaffinity(0, sizeof allowed, &allowed);
    CPU_ZERO(&own);
    for (size_t cpu = 0, seen = 0; cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, &allowed) && seen++ == which)
            CPU_SET(cpu, &own);
    sched_setaffinity(0, sizeof own, &own);
}

static double elapsed_ms(void) { return clock_ms(CLOCK_MONOTONIC) - start_ms; }

static void update(size_t which) {
    size_t index = !strcmp(layout, "padded") ? 16 * which : !strcmp(layout, "true") ? 0 : which;
    double now_ms = elapsed_ms();
    size_t turn = (size_t)(now_ms / TURN_MS);
    /* The pause keeps the end of one turn out of the next. */
    if (!strcmp(layout, "turns") && (turn % 2 != which || now_ms - (double)turn * TURN_MS > TURN_MS - 2)) {
        WORK();
    } else if (!strcmp(layout, "read")) {
        only_read(&counters[index]);
    } else {
        (is_atomic ? add_atomically : add_plainly)(&counters[index]);
    }
}

static void *work(void *argument) {
    size_t which = (size_t)argument;
    keep_to_own_cpu(which);
    /* Where it is allowed, this keeps other tests from holding the two apart. */
    setpriority(PRIO_PROCESS, 0, -10);
    for (size_t batch = 0, judged = 0, together = 0; batch < sizeof ran / 2 && (double)together * BATCH_MS < wanted_ms; batch++) {
        double before_ms = cpu_ms();
        while (elapsed_ms() < (double)(batch + 1) * BATCH_MS)
            update(which);
        __atomic_store_n(&ran[batch][which], 1 + (cpu_ms() - before_ms > 0.8 * BATCH_MS), __ATOMIC_RELAXED);
        for (unsigned char other; judged <= batch && (other = __atomic_load_n(&ran[judged][!which], __ATOMIC_RELAXED)); judged++)
            together += ran[judged][which] == 2 && other == 2;
    }
    return NULL;
}

int main(int argc, char **argv) {
    if (argc != 4)
        return 2;
    layout = argv[1];
    is_atomic = !strcmp(argv[2], "atomic");
    wanted_ms = atof(argv[3]);
    start_ms = clock_ms(CLOCK_MONOTONIC);
    pthread_t threads[2];
    for (size_t which = 0; which < 2; which++)
        pthread_create(&threads[which], NULL, work, (void *)which);
    for (size_t which = 0; which < 2; which++)
        pthread_join(threads[which], NULL);
    return 0;
}
