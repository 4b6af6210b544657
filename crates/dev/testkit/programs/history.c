/* history [threads|signal|spawn|wait]: runs work() and then done(), the same way each time.
 * With threads, three run them at once; signal raises one between; spawn starts children before and
 * a new program after; wait does it all in a new thread for each byte of input. */
#include "behaviours/check.h"
#include "spin.h"

int result;

FRAME int fib(int n) { return n < 2 ? n : fib(n - 1) + fib(n - 2); }
FRAME int twice(int n) { return 2 * n; }

FRAME int work(int rounds) {
    int (*volatile functions[])(int) = {fib, twice};
    int sum = 0;
    for (int round = 0; round < rounds; round++) {
        sum += functions[round % 2](round);
        if (round % 4 == 0) sum += getppid() < 0;
    }
    return sum;
}

FRAME void done(int sum) { result = sum; }

static void *round_of_work(void *unused) {
    done(work(10));
    return unused;
}

static void on_signal(int signal) { result += signal; }

int main(int argc, char **argv) {
    const char *mode = argc > 1 ? argv[1] : "";
    pthread_t threads[2];
    if (strcmp(mode, "threads") == 0)
        for (int index = 0; index < 2; index++) CHECK(pthread_create(&threads[index], NULL, round_of_work, NULL) == 0);
    if (strcmp(mode, "spawn") == 0) {
        pid_t child = fork();
        if (child == 0) _exit(round_of_work(NULL) != NULL);
        CHECK(status_of(child) == 0);
        if ((child = vfork()) == 0) _exit(work(10) != 83);
        CHECK(status_of(child) == 0);
    }
    round_of_work(NULL);
    if (strcmp(mode, "threads") == 0)
        for (int index = 0; index < 2; index++) pthread_join(threads[index], NULL);
    if (strcmp(mode, "signal") == 0) CHECK(signal(SIGUSR1, on_signal) != SIG_ERR && raise(SIGUSR1) == 0);
    if (strcmp(mode, "spawn") == 0) execl(argv[0], argv[0], NULL);
    for (char byte; strcmp(mode, "wait") == 0 && ok() == 0 && read(0, &byte, 1) == 1; pthread_join(threads[0], NULL))
        CHECK(round_of_work(NULL) == NULL && pthread_create(&threads[0], NULL, round_of_work, NULL) == 0);
    return result;
}
