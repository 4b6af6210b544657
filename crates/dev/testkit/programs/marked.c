/* Calls `work`, which uses no library. With an argument it also makes Callgrind's client requests. It prints
   whether it runs on Valgrind, and exits 3. */
#include <pthread.h>
#include <stdio.h>
#include <valgrind/callgrind.h>

#define KEPT __attribute__((noipa))

static volatile long sink;
static struct { long words[100]; } table;

KEPT long fibonacci(int depth) { return depth < 2 ? depth : fibonacci(depth - 1) + fibonacci(depth - 2); }

KEPT void clear(void) { __builtin_memset(&table, 0, sizeof table); }

KEPT void work(int depth) {
    sink = fibonacci(depth);
    clear();
    sink += table.words[depth];
}

KEPT void *in_thread(void *result) { return work(10), result; }

int main(int count, char **words) {
    (void)words;
    work(20);
    if (count > 1) {
        pthread_t thread;
        CALLGRIND_ZERO_STATS;
        CALLGRIND_START_INSTRUMENTATION;
        work(15);
        CALLGRIND_STOP_INSTRUMENTATION;
        work(3);
        CALLGRIND_DUMP_STATS_AT("first");
        CALLGRIND_START_INSTRUMENTATION;
        pthread_create(&thread, NULL, in_thread, NULL);
        pthread_join(thread, NULL);
        work(5);
    }
    printf("%u\n", RUNNING_ON_VALGRIND);
    return 3;
}
