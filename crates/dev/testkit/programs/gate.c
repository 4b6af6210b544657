/* Does AMOUNT of work, in one of the ways that a gate might overlook. Usage: gate WAY AMOUNT [ENDING] */
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "spin.h"

static unsigned long amount;
static char from[1 << 20], to[1 << 20];

FRAME static void *count(void *unused) {
    for (volatile unsigned long left = amount; left > 0; left--) {
    }
    return unused;
}

FRAME static void *tail(void *unused) { return count(unused); }

FRAME static void *repeat(void *unused) {
    void *source = from, *target = to;
    unsigned long bytes = amount;
    __asm__ volatile("rep movsb" : "+S"(source), "+D"(target), "+c"(bytes) : : "memory");
    return unused;
}

static void end(const char *ending) {
    if (!strcmp(ending, "abort")) raise(SIGKILL);
    if (!strcmp(ending, "linger")) close(1), close(2), sleep_ms(20000);
    _exit(!strcmp(ending, "fail"));
}

FRAME static void work(const char *way, const char *ending) {
    pthread_t thread;
    if (!strcmp(way, "plain")) count(0);
    if (!strcmp(way, "tail")) tail(0);
    if (!strcmp(way, "repeat")) repeat(0);
    if (!strcmp(way, "thread") && !pthread_create(&thread, 0, count, 0)) pthread_join(thread, 0);
    if (!strcmp(way, "child") || !strcmp(way, "orphan")) {
        pid_t parent = getpid();
        if (fork() == 0) {
            while (way[0] == 'o' && getppid() == parent) sleep_ms(20);
            count(0);
            end(ending);
        }
        if (way[0] == 'c') wait(0);
        end("");
    }
    end(ending);
}

int main(int argc, char **argv) {
    amount = strtoul(argv[2], 0, 10);
    work(argv[1], argc > 3 ? argv[3] : "");
}
