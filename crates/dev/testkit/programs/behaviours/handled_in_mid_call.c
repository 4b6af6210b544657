// A signal that has a handler still ends a blocked call, after ignored ones have not.
#include "check.h"

#include <fcntl.h>
#include <sys/epoll.h>

static pthread_t first;
static volatile int is_over, was_handled;

static void on_signal(int signal, siginfo_t *details, void *context) {
    (void)signal, (void)details, (void)context;
    was_handled = 1;
}

static void *pester(void *argument) {
    for (int round = 1; !is_over; round++, usleep(10000)) pthread_kill(first, round % 5 ? SIGWINCH : SIGUSR2);
    return argument;
}

int main(void) {
    static char bytes[1 << 20];
    struct epoll_event event;
    pthread_t thread;
    int ends[2];
    first = pthread_self();
    handle(SIGUSR2, on_signal, SA_RESTART);
    CHECK(pipe(ends) == 0 && pthread_create(&thread, NULL, pester, NULL) == 0);
    CHECK(write(ends[1], bytes, sizeof bytes) == fcntl(ends[1], F_GETPIPE_SZ) && was_handled);
    was_handled = 0;
    CHECK(epoll_wait(epoll_create1(0), &event, 1, 1000000) == -1 && errno == EINTR && was_handled);
    is_over = 1;
    return pthread_join(thread, NULL) || ok();
}
