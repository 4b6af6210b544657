/* phases ROUNDS: two threads whose work changes as they go, with an inlined function and a deep recursion. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

#define KEPT __attribute__((noipa))

static volatile unsigned long sink;
static long rounds;

static inline __attribute__((always_inline)) void churn(long turns) {
    for (long turn = 0; turn < turns; turn++) sink = sink * 31 + (unsigned long)turn;
}

KEPT void parse(void) { churn(20000); }

KEPT void render(void) { churn(30000); }

KEPT void descend(int depth) {
    if (depth > 0) descend(depth - 1);
    else parse();
    sink++;
}

static void *serve(void *unused) {
    pthread_setname_np(pthread_self(), "server");
    for (long round = 0; round < rounds; round++) render();
    usleep(30000);
    for (long round = 0; round < rounds; round++) descend(70);
    return unused;
}

int main(int count, char **words) {
    pthread_t thread;
    rounds = atol(words[count - 1]);
    pthread_create(&thread, NULL, serve, NULL);
    for (long round = 0; round < rounds; round++) parse();
    for (long round = 0; round < rounds; round++) render();
    return pthread_join(thread, NULL);
}
