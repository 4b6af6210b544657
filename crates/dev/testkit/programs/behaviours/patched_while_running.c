// One thread redirects a jump that others are running.
#include "check.h"

static unsigned char *code;
static volatile int seen[2], done;

static void *call_it(void *argument) {
    while (!done) *(volatile int *)argument = run(code + 3);
    return NULL;
}

int main(void) {
    pthread_t threads[2];
    code = map_page(PROT_READ | PROT_WRITE | PROT_EXEC);
    // Each target has a different number of branches, so a trace tells them apart.
    for (int i = 1; i < 60; i++) {
        for (int branch = 0; branch < i % 5; branch++) code[i * 32 + branch * 2] = 0x74;
        write_constant(code + i * 32 + i % 5 * 2, i);
    }
    code[3] = 0xe9;
    code[4] = 32 - 8;
    for (int i = 0; i < 2; i++) CHECK(pthread_create(&threads[i], NULL, call_it, (void *)&seen[i]) == 0);
    for (int i = 1; i < 60; i++) {
        __atomic_store_n((int *)(void *)(code + 4), i * 32 - 8, __ATOMIC_SEQ_CST);
        while (seen[0] != i || seen[1] != i) usleep(100);
    }
    done = 1;
    for (int i = 0; i < 2; i++) pthread_join(threads[i], NULL);
    return ok();
}
