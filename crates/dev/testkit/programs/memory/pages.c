/* pages COUNT MS [sparse | huge | warm]: keeps COUNT pages of a mapping of their own hot for MS.
 *
 * sparse  they are spread over 16 GiB     huge  the mapping asks for huge pages
 * warm    it first touches 20,000 others until it reads a byte, and says when it has left them
 */
#define _GNU_SOURCE
#include "../spin.h"
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { PAGE = 4096, HUGE_PAGE = 2 << 20, WARM_PAGES = 20000 };

/* Between two inaccessible pages, so that it merges with no other mapping. */
static volatile char *map_apart(size_t size, int advice) {
    char *whole = mmap(NULL, size + 2 * HUGE_PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    char *start = whole + HUGE_PAGE - (uintptr_t)whole % HUGE_PAGE;
    if (whole == MAP_FAILED || mprotect(start, size, PROT_READ | PROT_WRITE) != 0)
        abort();
    madvise(start, size, advice);
    return start;
}

static void touch(volatile char *start, size_t count, size_t stride) {
    for (size_t page = 0; page < count; page++)
        start[page * stride] = 1;
}

int main(int argc, char **argv) {
    size_t count = (size_t)atol(argv[1]);
    const char *mode = argc > 3 ? argv[3] : "";
    size_t size = !strcmp(mode, "sparse") ? 16ul << 30 : !strcmp(mode, "huge") ? count * HUGE_PAGE : count * PAGE;
    volatile char *hot = map_apart(size, !strcmp(mode, "huge") ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
    printf("%p\n", (void *)hot);
    fflush(stdout);
    if (!strcmp(mode, "warm")) {
        volatile char *warm = map_apart((size_t)WARM_PAGES * PAGE, MADV_NOHUGEPAGE);
        do
            touch(warm, WARM_PAGES, PAGE);
        while (poll(&(struct pollfd){.events = POLLIN}, 1, 0) == 0);
        getchar();
        puts("warm");
        fflush(stdout);
        getchar();
    }
    for (double until = cpu_ms() + atof(argv[2]); cpu_ms() < until;)
        touch(hot, count, size / count / PAGE * PAGE);
    return 0;
}
