/* For QEMU's user mode: two threads, a library, signals, a longjmp and a fork. */
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "board.h"

volatile unsigned sink;
static jmp_buf escape;

KEPT void work(void) { sink++; }

KEPT void *worker(void *result) {
    for (int round = 0; round < 1500; round++) work();
    return result;
}

KEPT void on_signal(int number) { sink += (unsigned)number; }

KEPT int compare(const void *one, const void *other) {
    if (*(const int *)one == *(const int *)other) longjmp(escape, 1);
    return 0;
}

KEPT void after_jump(void) { sink++; }

int main(void) {
    pthread_t threads[2];
    int numbers[] = {4, 4};
    for (int index = 0; index < 2; index++) pthread_create(&threads[index], NULL, worker, NULL);
    for (int index = 0; index < 2; index++) pthread_join(threads[index], NULL);
    signal(SIGUSR2, on_signal);
    for (int round = 0; round < 5; round++) raise(SIGUSR2);
    if (!setjmp(escape)) qsort(numbers, 2, sizeof *numbers, compare);
    after_jump();
    if (fork() == 0) _exit(0);
    wait(NULL);
    return 7;
}
