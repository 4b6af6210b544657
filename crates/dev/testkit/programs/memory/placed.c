/* placed MS: on CPU 0, waits on a mapping on node 0 for a quarter of MS, and then on one on node 1. */
#define _GNU_SOURCE
#include "../spin.h"
#include <linux/mempolicy.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { WORDS = 1 << 19 };

_Alignas(4096) uint64_t near[WORDS], far[WORDS];

FRAME void wait_on(uint64_t *words, unsigned long node, double ms) {
    unsigned long nodes = 1ul << node;
    if (syscall(SYS_mbind, words, sizeof near, MPOL_BIND, &nodes, 64, MPOL_MF_MOVE) != 0)
        abort();
    memset(words, 0, sizeof near);
    words[WORDS - 8] = 1;
    /* An emulator takes interrupts only after a branch, and a comparison counts as part of that. */
    for (double until = cpu_ms() + ms; cpu_ms() < until;) {
        uint64_t *word = words;
        __asm__ volatile("1: add $64, %0; cmpq $1, (%0); jne 1b" : "+r"(word) : : "memory", "cc");
    }
}

int main(int argc, char **argv) {
    cpu_set_t first;
    CPU_ZERO(&first);
    CPU_SET(0, &first);
    if (argc != 2 || sched_setaffinity(0, sizeof first, &first) != 0)
        return 2;
    wait_on(near, 0, atof(argv[1]) * 0.25);
    wait_on(far, 1, atof(argv[1]) * 0.75);
    return 0;
}
