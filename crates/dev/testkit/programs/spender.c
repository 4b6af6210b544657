// Uses so many milliseconds of CPU time, sleeps for as long, and exits with a status.
// If a program is named, a second thread then runs that instead.
#include <pthread.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

static void *replace(void *program) {
    execlp(program, program, (char *)NULL);
    exit(97);
}

int main(int count, char **words) {
    if (count < 3) return 99;
    long wanted_ms = atol(words[1]);
    for (struct timespec used = {0, 0}; used.tv_sec * 1000 + used.tv_nsec / 1000000 < wanted_ms;)
        if (clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &used) != 0) return 98;
    usleep((useconds_t)wanted_ms * 1000);
    pthread_t thread;
    if (count > 3 && pthread_create(&thread, NULL, replace, words[3]) == 0) pause();
    return atoi(words[2]);
}
