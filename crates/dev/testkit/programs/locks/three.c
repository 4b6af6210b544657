/* three HOLD_US ROUNDS: three locks, each with one holder and one waiter, who prints how long it waited.
 * An idle thread waits on a condition variable meanwhile. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#define KEPT __attribute__((noipa))

pthread_mutex_t journal = PTHREAD_MUTEX_INITIALIZER, quiet = PTHREAD_MUTEX_INITIALIZER;
pthread_rwlock_t routes = PTHREAD_RWLOCK_INITIALIZER;
pthread_cond_t never = PTHREAD_COND_INITIALIZER;
static pthread_mutex_t *cache;
static long hold_us, rounds, waited_ns[3];
static volatile int holders = 3, sink;

static long now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000 + now.tv_nsec;
}

KEPT void spin(long us) {
    for (long end_ns = now_ns() + 1000 * us; now_ns() < end_ns;)
        for (volatile int turn = 0; turn < 200; turn++) continue;
}

KEPT void flush(void) { pthread_mutex_lock(&journal), usleep((useconds_t)hold_us), pthread_mutex_unlock(&journal), sink = 0; }

KEPT void evict(void) { pthread_mutex_lock(cache), spin(hold_us / 2), pthread_mutex_unlock(cache), sink = 0; }

KEPT void reload(void) { pthread_rwlock_wrlock(&routes), usleep((useconds_t)hold_us / 3), pthread_rwlock_unlock(&routes), sink = 0; }

#define TIMED(index, lock) ({ long start_ns = now_ns(); lock; waited_ns[index] += now_ns() - start_ns; })

KEPT void append(void) { TIMED(0, pthread_mutex_lock(&journal)), pthread_mutex_unlock(&journal), sink = 0; }

KEPT void look_up(void) { TIMED(1, pthread_mutex_lock(cache)), pthread_mutex_unlock(cache), sink = 0; }

KEPT void route(void) { TIMED(2, pthread_rwlock_rdlock(&routes)), pthread_rwlock_unlock(&routes), sink = 0; }

KEPT pthread_mutex_t *make_cache(void) {
    pthread_mutex_t *lock = malloc(sizeof *lock);
    return pthread_mutex_init(lock, NULL), lock;
}

static void *hold(void *job) {
    for (long round = 0; round < rounds; round++) ((void (*)(void))job)(), usleep((useconds_t)hold_us / 4);
    return __atomic_fetch_sub(&holders, 1, __ATOMIC_RELAXED), NULL;
}

static void *use(void *job) {
    while (holders > 0) ((void (*)(void))job)(), usleep((useconds_t)(hold_us / 8 + rand() % (hold_us / 8)));
    return NULL;
}

static void *idle(void *unused) { return pthread_mutex_lock(&quiet), pthread_cond_wait(&never, &quiet), unused; }

int main(int count, char **words) {
    void (*jobs[])(void) = {flush, evict, reload, append, look_up, route};
    pthread_t threads[7];
    hold_us = atol(words[1]), rounds = atol(words[count - 1]), cache = make_cache();
    pthread_create(&threads[6], NULL, idle, NULL);
    for (int index = 0; index < 6; index++) pthread_create(&threads[index], NULL, index < 3 ? hold : use, (void *)jobs[index]);
    for (int index = 0; index < 6; index++) pthread_join(threads[index], NULL);
    printf("append %ld\nlook_up %ld\nroute %ld\n", waited_ns[0], waited_ns[1], waited_ns[2]);
}
