/* Works alone, then in so many threads, then alone again. `parse`, whose frame is 20 KB, has three
   fifths of the CPU time, and `greet` and `alone` a fifth each. */
#include <pthread.h>
#include <stdlib.h>
#include <time.h>

#define KEPT __attribute__((noipa))

static long cpu_us(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

KEPT void spin(long length_us) {
    for (long end_us = cpu_us() + length_us; cpu_us() < end_us;)
        for (volatile int turn = 0; turn < 100000; turn++) continue;
}

KEPT int parse(void) {
    volatile char line[20000];
    for (unsigned at = 0; at < sizeof line; at += 512) line[at] = 1;
    spin(15000);
    return line[0];
}

KEPT int greet(void) { return spin(5000), 1; }

KEPT int alone(int threads) { return spin(2500L * threads), 1; }

KEPT void *serve(void *result) { return greet() + parse() ? result : NULL; }

int main(int count, char **words) {
    static pthread_t all[1000];
    int threads = count > 1 ? atoi(words[1]) % 1000 : 0;
    alone(threads);
    for (int index = 0; index < threads; index++) pthread_create(all + index, NULL, serve, all);
    for (int index = 0; index < threads; index++) pthread_join(all[index], NULL);
    return alone(threads) - 1;
}
