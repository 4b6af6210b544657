/* frames SHAPE MS: spins in leaf under a stack that is hard to unwind. */
#include "spin.h"
#include <signal.h>
#include <stdlib.h>
#include <string.h>

static double duration_ms;

FRAME void leaf(void) { SPIN(duration_ms); }

/* Each level holds 40 KiB, which is written to or not. */
FRAME void large(int levels, int touch) {
    char buffer[40 << 10];
    if (touch)
        memset(buffer, 1, sizeof buffer);
    if (levels > 1)
        large(levels - 1, touch);
    else
        leaf();
    __asm__ volatile("" : : "r"(buffer) : "memory");
}

FRAME void recurse(int depth) {
    if (depth > 1)
        recurse(depth - 1);
    else
        leaf();
    NO_TAIL_CALL();
}

FRAME void handler(int number) {
    leaf();
    __asm__ volatile("" : : "r"(number));
}

FRAME void interrupted(void) {
    signal(SIGUSR1, handler);
    raise(SIGUSR1);
    NO_TAIL_CALL();
}

FRAME int compare(const void *a, const void *b) {
    leaf();
    return *(const int *)a - *(const int *)b;
}

/* A frame of variable size and extra alignment, whose rule is a DWARF expression on x86-64. */
FRAME void realigned(int size) {
    _Alignas(64) char fixed[64];
    char variable[size];
    __asm__ volatile("" : : "r"(fixed), "r"(variable) : "memory");
    leaf();
    NO_TAIL_CALL();
}

int main(int argc, char **argv) {
    const char *shape = argv[1];
    int pair[2] = {2, 1};
    duration_ms = atof(argv[2]);
    if (strcmp(shape, "one-large") == 0)
        large(1, 1);
    else if (strcmp(shape, "two-large") == 0)
        large(2, 1);
    else if (strcmp(shape, "untouched") == 0)
        large(1, 0);
    else if (strcmp(shape, "recursion") == 0)
        recurse(200);
    else if (strcmp(shape, "signal") == 0)
        interrupted();
    else if (strcmp(shape, "callback") == 0)
        qsort(pair, 2, sizeof pair[0], compare);
    else
        realigned(argc * 100);
    return 0;
}
