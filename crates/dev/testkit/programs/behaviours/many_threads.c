// Threads that start, contend and end each have their own state.
#include "check.h"
#include "mixer.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static __thread long own;
static long total;

static void *work(void *argument) {
    for (int i = 0; i < 500; i++) {
        pthread_mutex_lock(&lock);
        total++, own++;
        pthread_mutex_unlock(&lock);
    }
    CHECK(own == 500 && mix(5000) == *(uint64_t *)argument);
    return argument;
}

int main(void) {
    uint64_t expected = mix(5000);
    pthread_t threads[40];
    for (int round = 0; round < 5; round++) {
        for (int i = 0; i < 40; i++) CHECK(pthread_create(&threads[i], NULL, work, &expected) == 0);
        for (int i = 0; i < 40; i++) CHECK(pthread_join(threads[i], NULL) == 0);
    }
    CHECK(total == 5 * 40 * 500);
    return ok();
}
