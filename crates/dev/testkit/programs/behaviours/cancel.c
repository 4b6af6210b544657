// Cancelling a thread unwinds it from inside a system call.
#include "check.h"

static volatile int cleaned;

static void clean(void *argument) { cleaned = argument == NULL; }

static void *wait_for_ever(void *argument) {
    pthread_cleanup_push(clean, argument);
    for (;;) pause();
    pthread_cleanup_pop(0);
    return NULL;
}

int main(void) {
    pthread_t thread;
    void *result = NULL;
    CHECK(pthread_create(&thread, NULL, wait_for_ever, NULL) == 0);
    usleep(50000);
    CHECK(pthread_cancel(thread) == 0 && pthread_join(thread, &result) == 0);
    CHECK(result == PTHREAD_CANCELED && cleaned);
    return ok();
}
