/* Two threads, each with a counter of its own. */
#include <pthread.h>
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

int main(void) {
    pthread_t threads[THREADS];
    for (int at = 0; at < THREADS; at++) pthread_create(&threads[at], NULL, count, &counters[at]);
    for (int at = 0; at < THREADS; at++) pthread_join(threads[at], NULL);
    printf("%ld\n", counters[0].hits + counters[1].hits);
    return 0;
}
