// Code becomes writable just as another thread first runs it.
#include "check.h"

static unsigned char *volatile code;
static pthread_barrier_t together;

static void *run_each(void *argument) {
    for (int round = 0; round < 300; round++) {
        pthread_barrier_wait(&together);
        CHECK(run(code) == 1);
        pthread_barrier_wait(&together);
    }
    return argument;
}

int main(void) {
    pthread_t thread;
    pthread_barrier_init(&together, NULL, 2);
    CHECK(pthread_create(&thread, NULL, run_each, NULL) == 0);
    for (int round = 0; round < 300; round++) {
        code = map_page(PROT_READ | PROT_WRITE);
        write_constant(code, 1);
        CHECK(mprotect(code, PAGE, PROT_READ | PROT_EXEC) == 0);
        pthread_barrier_wait(&together);
        CHECK(mprotect(code, PAGE, PROT_READ | PROT_WRITE | PROT_EXEC) == 0);
        pthread_barrier_wait(&together);
        write_constant(code, 2);
        CHECK(run(code) == 2 && mprotect(code, PAGE, PROT_NONE) == 0);
    }
    return ok();
}
