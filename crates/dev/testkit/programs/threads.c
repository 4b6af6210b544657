/*
 * threads busy COUNT MS      COUNT threads each use MS of CPU time.
 * threads work COUNT ROUNDS  COUNT threads each do a fixed amount of work.
 * threads service SLEEPERS   starts sleeping threads and "early", and prints a line. Each byte on
 *                            its input then starts the thread "late" and a child, and is answered
 *                            when both are done.
 * threads lock MS            "holder" sleeps with a lock that "waiter" wants.
 * threads naps MS            sleeps in short naps, three times as long in one place as in another.
 * threads named NAME MS      spins under that name.
 */
#define _GNU_SOURCE
#include "spin.h"
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

static long amount;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

FRAME void *busy(void *name) {
    if (name)
        prctl(PR_SET_NAME, name);
    SPIN((double)amount);
    return 0;
}

FRAME void *work(void *result) {
    for (long round = 0; round < amount; round++)
        WORK();
    return result;
}

FRAME void *sleeper(void *result) {
    pause();
    return result;
}

FRAME void *early(void *result) {
    prctl(PR_SET_NAME, "early");
    for (;;) {
        SPIN(3);
        sleep_ms(10);
    }
    return result;
}

FRAME void *wait_for_lock(void *result) {
    prctl(PR_SET_NAME, "waiter");
    pthread_mutex_lock(&lock);
    pthread_mutex_unlock(&lock);
    return result;
}

FRAME void nap_long(void) {
    sleep_ms(3);
    NO_TAIL_CALL();
}

FRAME void nap_short(void) {
    sleep_ms(1);
    NO_TAIL_CALL();
}

FRAME void hold_lock(void) {
    sleep_ms(amount);
    pthread_mutex_unlock(&lock);
    NO_TAIL_CALL();
}

static pthread_t start(void *(*function)(void *), void *argument) {
    pthread_attr_t attributes;
    pthread_t thread;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, 256 << 10);
    if (pthread_create(&thread, &attributes, function, argument) != 0)
        abort();
    return thread;
}

static void run_all(void *(*function)(void *), int count) {
    pthread_t threads[count];
    for (int index = 0; index < count; index++)
        threads[index] = start(function, 0);
    for (int index = 0; index < count; index++)
        pthread_join(threads[index], 0);
}

static void serve(int sleepers) {
    for (int index = 0; index < sleepers; index++)
        start(sleeper, 0);
    start(early, 0);
    amount = 300;
    while (puts("ready") >= 0 && fflush(stdout) == 0 && getchar() != EOF) {
        pthread_t late = start(busy, "late");
        if (fork() == 0) {
            busy("child");
            _exit(0);
        }
        wait(0);
        pthread_join(late, 0);
    }
}

int main(int argc, char **argv) {
    const char *mode = argv[1];
    amount = atol(argv[argc - 1]);
    if (strcmp(mode, "busy") == 0 || strcmp(mode, "work") == 0) {
        run_all(mode[0] == 'b' ? busy : work, atoi(argv[2]));
    } else if (strcmp(mode, "service") == 0) {
        serve((int)amount);
    } else if (strcmp(mode, "lock") == 0) {
        prctl(PR_SET_NAME, "holder");
        pthread_mutex_lock(&lock);
        pthread_t waiter = start(wait_for_lock, 0);
        hold_lock();
        pthread_join(waiter, 0);
    } else if (strcmp(mode, "naps") == 0) {
        for (long slept = 0; slept < amount; slept += 4) {
            nap_long();
            nap_short();
        }
    } else {
        busy(argv[2]);
    }
    return 0;
}
