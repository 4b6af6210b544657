/* shares MS [STATUS | abort]: spends 3/4 of MS under heavy and 1/4 under light, then ends. */
#include "spin.h"
#include <stdlib.h>
#include <string.h>

static inline __attribute__((always_inline)) void inlined_work(double ms) {
    SPIN(ms); /* the hot line */
}

FRAME void leaf(double ms) { inlined_work(ms); }

FRAME void heavy(double ms) {
    leaf(ms);
    NO_TAIL_CALL();
}

FRAME void light(double ms) {
    leaf(ms);
    NO_TAIL_CALL();
}

int main(int argc, char **argv) {
    heavy(atof(argv[1]) * 0.75);
    light(atof(argv[1]) * 0.25);
    if (argc > 2 && strcmp(argv[2], "abort") == 0)
        abort();
    return argc > 2 ? atoi(argv[2]) : 0;
}
