// A thread that is not the first replaces the program, after a failed attempt.
#include "check.h"
#include "mixer.h"

static void *replace(void *program) {
    CHECK(execl("/no/such/program", "none", NULL) == -1 && errno == ENOENT);
    execl(program, program, "again", NULL);
    return NULL;
}

int main(int count, char **words) {
    pthread_t thread;
    if (count > 1) {
        CHECK(getpid() == gettid());
        return ok();
    }
    CHECK(pthread_create(&thread, NULL, replace, words[0]) == 0);
    for (;;) mix(1000);
}
