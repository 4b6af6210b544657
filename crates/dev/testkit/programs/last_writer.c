/* last_writer SEED mutex|spin|race: four threads store to one word, and it prints which was last under the lock. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define KEPT __attribute__((noipa))

volatile long shared;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_spinlock_t spin;
static const char *kind;
static unsigned seed;
static volatile int stores, phases[4];

KEPT void store_0(void) { shared = 0, stores++; }
KEPT void store_1(void) { shared = 1, stores++; }
KEPT void store_2(void) { shared = 2, stores++; }
KEPT void store_3(void) { shared = 3, stores++; }

KEPT void done(void) { printf("last store_%ld\n", shared), fflush(stdout); }

static void *work(void *given) {
    void (*store)(void) = (void (*[])(void)){store_0, store_1, store_2, store_3}[(long)given];
    unsigned own = seed * 4 + (unsigned)(long)given;
    if (!strcmp(kind, "race")) {
        /* Nothing but plain stores makes each wait for the others, before it stores and after. */
        for (int phase = 1; phase <= 2; phase++) {
            phases[(long)given] = phase;
            while (phases[0] < phase || phases[1] < phase || phases[2] < phase || phases[3] < phase) continue;
            if (phase == 1) store();
        }
        return NULL;
    }
    for (int rounds = 1 + rand_r(&own) % 2000; rounds > 0; rounds--) {
        if (!strcmp(kind, "spin")) pthread_spin_lock(&spin), store(), pthread_spin_unlock(&spin);
        else pthread_mutex_lock(&mutex), store(), pthread_mutex_unlock(&mutex);
        for (volatile int turn = rand_r(&own) % 3000; turn > 0; turn--) continue;
    }
    return NULL;
}

int main(int count, char **words) {
    pthread_t threads[4];
    seed = (unsigned)atoi(words[1]), kind = words[count - 1];
    pthread_spin_init(&spin, 0);
    for (long index = 0; index < 4; index++) pthread_create(&threads[index], NULL, work, (void *)index);
    for (int index = 0; index < 4; index++) pthread_join(threads[index], NULL);
    done();
}
