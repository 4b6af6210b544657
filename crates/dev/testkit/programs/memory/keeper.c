/* keeper ROUNDS [abort]: keeps, frees, resizes and maps memory, in amounts that are known. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define KEPT __attribute__((noipa))

static void *volatile kept;
static long rounds;

KEPT void leak(void) { kept = malloc(1000); }

KEPT void churn(void) { free(kept = malloc(100)), kept = NULL; }

KEPT void spike(void) { free(kept = calloc(8, 1 << 20)), kept = NULL; }

/* The last resizing fails, and leaves the block. */
KEPT void resize(void) {
    void *block = NULL;
    for (size_t size = 1; size <= 65536; size *= 2) kept = realloc(block, size), block = kept;
    kept = realloc(block, SIZE_MAX / 2);
}

KEPT char *map(void) {
    char *start = mmap(NULL, 3 << 20, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return munmap(start + (1 << 20), 1 << 20), start;
}

KEPT void deep(int depth) {
    volatile char frame[1000] = {0};
    if (depth > 0) deep(depth - 1);
    else kept = malloc(777);
    frame[0] = frame[1];
}

static void *in_thread(void *given) { return deep(40), free(given), NULL; }

KEPT void hand_over(void) {
    pthread_t thread;
    pthread_create(&thread, NULL, in_thread, malloc(5000)), pthread_join(thread, NULL);
}

int main(int count, char **words) {
    rounds = atol(words[1]);
    resize(), map(), hand_over();
    for (long round = 0; round < rounds; round++) {
        leak();
        for (int turn = 0; turn < 100; turn++) churn();
        if (round == rounds / 2) spike();
    }
    if (count > 2) {
        char *volatile block = malloc(24);
        memset(block, 0x41, (size_t)count * 20), free(block), free(block);
    }
}
