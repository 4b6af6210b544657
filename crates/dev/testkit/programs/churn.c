/* Takes turns with brief threads or processes, and prints the share of the work that those did.
 * Usage: churn thread|process STEPS [PARENT'S STEPS] */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "spin.h"

/* Both are of the children and of the parent. Time is in milliseconds. */
static unsigned long steps[2];
static double *spent;

#define TIMED(name, index)                                                                         \
    FRAME static void *name(void *unused) {                                                        \
        double start = cpu_ms();                                                                   \
        for (unsigned long step = 0, value = 3; step < steps[index]; step++) {                     \
            value = value * value + 1;                                                             \
            __asm__ volatile("" : "+r"(value));                                                    \
        }                                                                                          \
        spent[index] += cpu_ms() - start;                                                          \
        return unused;                                                                             \
    }
TIMED(in_child, 0)
TIMED(in_parent, 1)

int main(int argc, char **argv) {
    if (argc < 3) return 2;
    steps[0] = strtoul(argv[2], 0, 10);
    steps[1] = strtoul(argv[argc - 1], 0, 10);
    spent = mmap(0, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    while (spent[0] + spent[1] < 1500) {
        pthread_t thread;
        if (argv[1][0] == 't') {
            pthread_create(&thread, 0, in_child, 0);
            pthread_join(thread, 0);
        } else if (fork() == 0) {
            _exit(in_child(0) != 0);
        }
        wait(0);
        in_parent(0);
    }
    printf("%f\n", spent[0] / (spent[0] + spent[1]));
}
