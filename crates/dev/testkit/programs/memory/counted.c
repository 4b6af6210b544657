/* Makes a known number of accesses to each object, on x86-64.
 *
 * global   1,000 loads              aligned  2,000 stores         source, copy  4,096 bytes by rep movsq
 * grown    3,000 updates in place   child    500 loads, in a forked process
 */
#include "../spin.h"
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

uint64_t global[1000], source[512], copy[512];

FRAME void load(const volatile uint64_t *words, int count) {
    for (int index = 0; index < count; index++)
        (void)words[index];
}

FRAME void store(volatile uint64_t *words, int count) {
    for (int index = 0; index < count; index++)
        words[index] = 0;
}

FRAME void update(uint64_t *words, int count) {
    for (int index = 0; index < count; index++)
        __asm__ volatile("incq %0" : "+m"(words[index]));
}

FRAME void repeat(uint64_t *to, const uint64_t *from, size_t count) {
    __asm__ volatile("rep movsq" : "+D"(to), "+S"(from), "+c"(count) : : "memory");
}

int main(void) {
    void *aligned;
    if (posix_memalign(&aligned, 4096, 16000) != 0) /* site: aligned */
        return 1;
    uint64_t *small = malloc(8);
    uint64_t *grown = realloc(small, 24000); /* site: grown */
    uint64_t *child = calloc(500, 8);        /* site: child */
    if (!grown || !child)
        abort();
    load(global, 1000);
    store(aligned, 2000);
    update(grown, 3000);
    repeat(copy, source, 512);
    if (fork() == 0) {
        load(child, 500);
        _exit(0);
    }
    wait(NULL);
    free(aligned);
    free(grown);
    free(child);
    return 0;
}
