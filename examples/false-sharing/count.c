/* Two threads, each with a counter of its own. */
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>

enum { THREADS = 2, ROUNDS = 40000000 };

static _Alignas(128) struct counter {
    atomic_long hits;
} counters[THREADS];

static void *count(void *argument) {
    struct counter *own = argument;
    for (long round = 0; round < ROUNDS; round++) own->hits++;
    return NULL;
}

/* On a busy machine the threads could otherwise take turns on one CPU, where they would not contend. */
static void give_a_cpu_each(const pthread_t *threads) {
    cpu_set_t allowed, own;
    sched_getaffinity(0, sizeof allowed, &allowed);
    for (int cpu = 0, at = 0; cpu < CPU_SETSIZE && at < THREADS; cpu++) {
        CPU_ZERO(&own);
        CPU_SET(cpu, &own);
        if (CPU_ISSET(cpu, &allowed)) pthread_setaffinity_np(threads[at++], sizeof own, &own);
    }
}

int main(void) {
    pthread_t threads[THREADS];
    for (int at = 0; at < THREADS; at++) pthread_create(&threads[at], NULL, count, &counters[at]);
    give_a_cpu_each(threads);
    for (int at = 0; at < THREADS; at++) pthread_join(threads[at], NULL);
    printf("%ld\n", counters[0].hits + counters[1].hits);
    return 0;
}
