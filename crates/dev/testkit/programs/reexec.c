// Starts threads and replaces itself with itself from one of them, for ever.
#include "behaviours/check.h"

static void *wait_or_replace(void *program) {
    if (program) execl(program, program, NULL);
    for (;;) pause();
    return NULL;
}

int main(int count, char **words) {
    pthread_t thread;
    for (int i = 0; i < 12; i++) CHECK(pthread_create(&thread, NULL, wait_or_replace, i == 11 && count ? words[0] : NULL) == 0);
    wait_or_replace(NULL);
}
