/* What a debugger must be able to show: thread-local variables, a watched word, a signal, vectors and a child. */
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#define KEPT __attribute__((noipa))

__thread int own = 5;
volatile long watched, copy;
char received[16];

KEPT void in_thread(void) { copy = watched; }

KEPT void in_child(void) { _exit(7); }

KEPT void after_child(int status) { copy = WEXITSTATUS(status); }

static void *work(void *unused) {
    own = 42, errno = EDOM, watched = 1;
    return in_thread(), unused;
}

static void ignore(int number) { copy = number; }

int main(void) {
    pthread_t thread;
    int status, ends[2];
    if (pipe(ends) || write(ends[1], "abc", 3) != 3 || read(ends[0], received, 16) != 3) return 1;
    pthread_create(&thread, NULL, work, NULL), pthread_join(thread, NULL);
    watched = 2;
    signal(SIGUSR1, ignore), raise(SIGUSR1);
    if (fork() == 0) in_child();
    wait(&status), after_child(status);
    return *(volatile int *)(8 * watched);
}
