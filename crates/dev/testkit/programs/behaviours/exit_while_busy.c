// A process ends while its other threads run, wait and start more.
#include "check.h"
#include "mixer.h"

static void *brief(void *argument) { return argument; }

static void *churn(void *argument) {
    for (pthread_t thread;; mix(100)) {
        if (argument && pthread_create(&thread, NULL, brief, NULL) == 0) pthread_join(thread, NULL);
    }
    return NULL;
}

int main(void) {
    pthread_t thread;
    for (long i = 0; i < 4; i++) CHECK(pthread_create(&thread, NULL, churn, (void *)(i % 2)) == 0);
    usleep(30000);
    return ok();
}
