// A program with a limited address space runs more code than a small cache holds.
#include "check.h"
#include "mixer.h"

enum { BRANCHES = 400000 };
static volatile int done;

static void *keep_busy(void *argument) {
    while (!done) CHECK(mix(1000) == *(uint64_t *)argument);
    return NULL;
}

int main(void) {
    const size_t size = 2 * BRANCHES + 6;
    unsigned char *code = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    uint64_t expected = mix(1000);
    pthread_t thread;
    for (size_t i = 0; i < BRANCHES; i++) code[2 * i] = 0x70; // jo, to the next instruction
    write_constant(code + 2 * BRANCHES, 5);
    CHECK(mprotect(code, size, PROT_READ | PROT_EXEC) == 0);
    CHECK(pthread_create(&thread, NULL, keep_busy, &expected) == 0);
    CHECK(run(code) == 5);
    done = 1;
    CHECK(pthread_join(thread, NULL) == 0);
    return ok();
}
