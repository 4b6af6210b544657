/* page_faults MS: spends MS on first touches of pages, and then MS in a loop with system calls. */
#include "spin.h"
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum { SIZE = 64 << 20, PAGE = 4096 };

FRAME void touch(volatile char *pages) {
    for (long offset = 0; offset < SIZE; offset += PAGE)
        (void)pages[offset];
}

FRAME void faults(double ms) {
    for (double until = cpu_ms() + ms; cpu_ms() < until;) {
        char *pages = mmap(0, SIZE, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (pages == MAP_FAILED)
            exit(1);
        madvise(pages, SIZE, MADV_NOHUGEPAGE);
        touch(pages);
    }
}

FRAME void calls(double ms) {
    for (double until = cpu_ms() + ms; cpu_ms() < until;)
        getppid();
}

int main(int argc, char **argv) {
    faults(atof(argv[argc - 1]));
    calls(atof(argv[argc - 1]));
    return 0;
}
