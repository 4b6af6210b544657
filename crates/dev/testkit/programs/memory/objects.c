/* objects MODE MS: waits on data whose owners are known.
 *
 * three   a global, a heap block and another behind a wrapper, for 50%, 30% and 20% of MS
 * chase   a list of small heap blocks, through one instruction that overwrites its own pointer
 * reuse   the same addresses, first from one site and then from another, for half of MS each
 * churn   as chase, after more blocks than are all logged have come and gone at the same addresses
 * others  a thread's stack and a mapped file, for half of MS each
 */
#define _GNU_SOURCE
#include "../spin.h"
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { WORDS = 1 << 19, NODES = 1 << 15, SMALL = 1 << 10 };

uint64_t table[WORDS];

FRAME void *xmalloc(size_t size) {
    void *block = malloc(size);
    if (!block)
        abort();
    return memset(block, 0, size);
}

/* Each load needs the one before. `count` is a power of two. */
FRAME void gather(const volatile uint64_t *words, uint64_t count, double ms) {
    uint64_t state = 1;
    for (double until = cpu_ms() + ms; cpu_ms() < until;)
        for (int round = 0; round < 100000; round++)
            state = state * 6364136223846793005u + 1 + words[state >> 40 & (count - 1)];
}

FRAME void three(double ms) {
    uint64_t *first = malloc(sizeof table);   /* site: first */
    uint64_t *second = xmalloc(sizeof table); /* site: second */
    if (!first)
        abort();
    memset(first, 1, sizeof table);
    memset(table, 1, sizeof table);
    gather(table, WORDS, ms * 0.5);
    gather(first, WORDS, ms * 0.3);
    gather(second, WORDS, ms * 0.2);
    free(first);
    free(second);
}

static inline __attribute__((always_inline)) void follow(void **node, double ms) {
    for (double until = cpu_ms() + ms; cpu_ms() < until;)
        for (int round = 0; round < 100000; round++)
            node = *(void *volatile *)node;
}

FRAME void chase(double ms) {
    static void **nodes[NODES];
    for (int index = 0; index < NODES; index++)
        nodes[index] = xmalloc(56); /* site: nodes */
    for (unsigned index = 0; index < NODES; index++)
        *nodes[index] = nodes[(index * 12345 + 1) % NODES];
    follow(nodes[0], ms);
}

FRAME void churn(double ms) {
    static void *blocks[NODES];
    for (int round = 0; round < 12; round++) {
        for (int index = 0; index < NODES; index++)
            blocks[index] = xmalloc(56);
        for (int index = 0; index < NODES; index++)
            free(blocks[index]);
    }
    chase(ms);
}

/* Nothing but loads: from a block that fits in the cache, those of `gather` get few samples. */
FRAME void go_round(void **links, double ms) {
    for (unsigned index = 0; index < SMALL; index++)
        links[index] = &links[(index * 12345 + 1) % SMALL];
    follow(links, ms);
}

FRAME void reuse(double ms) {
    void **block = xmalloc(8 * SMALL); /* site: before */
    uintptr_t address = (uintptr_t)block;
    go_round(block, ms / 2);
    free(block);
    block = xmalloc(8 * SMALL); /* site: after */
    go_round(block, ms / 2);
    puts(address == (uintptr_t)block ? "reused" : "moved");
    free(block);
}

static void *on_stack(void *ms) {
    uint64_t words[WORDS / 4] = {0};
    pthread_setname_np(pthread_self(), "worker");
    gather(words, WORDS / 4, *(double *)ms / 2);
    return NULL;
}

FRAME void others(double ms) {
    pthread_t thread;
    pthread_create(&thread, NULL, on_stack, &ms);
    pthread_join(thread, NULL);
    FILE *file = fopen("words.bin", "w+");
    if (!file || ftruncate(fileno(file), sizeof table) != 0)
        abort();
    gather(mmap(NULL, sizeof table, PROT_READ, MAP_SHARED, fileno(file), 0), WORDS, ms / 2);
    fclose(file);
}

int main(int argc, char **argv) {
    if (argc != 3)
        return 2;
    const char *mode = argv[1];
    void (*run)(double) = !strcmp(mode, "three")   ? three
                          : !strcmp(mode, "chase") ? chase
                          : !strcmp(mode, "churn") ? churn
                          : !strcmp(mode, "reuse") ? reuse
                                                   : others;
    run(atof(argv[2]));
    return 0;
}
