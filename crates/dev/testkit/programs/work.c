/* work MODE FIRST SECOND: `first` and `second` do so many thousand rounds of the same work.
 *
 * sweep   add one array to another       hash    fold an array into one number, step by step
 * atomic  add to an atomic counter       divide  divide
 */
#include "spin.h"
#include <stdatomic.h>
#include <stdlib.h>

enum { LENGTH = 1000 };

float sums[LENGTH], terms[LENGTH];
unsigned char bytes[LENGTH];
atomic_long counter;
volatile unsigned long sink = 12345;

FRAME void sweep(float *restrict into, const float *restrict from) {
    for (int at = 0; at < LENGTH; at++) into[at] += from[at]; /* the sweep */
}

static inline __attribute__((always_inline)) void work(char mode, long rounds) {
    while (rounds--) {
        unsigned long value = sink;
        if (mode == 's') sweep(sums, terms);
        for (int at = 0; mode == 'h' && at < LENGTH; at++) value = (value ^ bytes[at]) * 0x100000001b3;
        for (int at = 0; mode == 'a' && at < LENGTH; at++) counter++; /* the atomic */
        for (unsigned at = 1; mode == 'd' && at <= LENGTH; at++) value = ~value / at; /* the divide */
        sink = value;
    }
}

FRAME void first(char mode, long rounds) { work(mode, rounds); }

FRAME void second(char mode, long rounds) { work(mode, rounds); }

int main(int argc, char **argv) {
    if (argc != 4) return 2;
    /* By turns, so that a change in the machine's speed affects both. */
    for (int turn = 0; turn < 100; turn++) {
        first(argv[1][0], atol(argv[2]) * 10);
        second(argv[1][0], atol(argv[3]) * 10);
    }
    return 0;
}
