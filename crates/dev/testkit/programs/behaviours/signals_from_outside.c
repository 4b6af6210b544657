// Another process keeps sending a signal that is ignored. The kernel wakes one thread for it, and another
// may take it first, as any does that changes its mask. No wait is cut short.
#include "check.h"

#include <sys/epoll.h>

static volatile int may_meddle, is_over;

static void *meddle(void *argument) {
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGUSR1);
    while (!may_meddle) usleep(1000);
    for (int round = 0; !is_over; round++) pthread_sigmask(round % 2 ? SIG_BLOCK : SIG_UNBLOCK, &signals, NULL);
    return argument;
}

int main(void) {
    struct epoll_event event;
    pthread_t thread;
    int waiter = epoll_create1(0), ends[2];
    CHECK(pipe(ends) == 0 && pthread_create(&thread, NULL, meddle, NULL) == 0);
    pid_t parent = getpid(), child = fork();
    for (int round = 0; child == 0; round++, usleep(3000))
        CHECK(kill(parent, SIGWINCH) == 0 && (round != 3 || write(ends[1], "", 1) == 1));
    // The first such signal is still at risk, so no other thread is busy then.
    CHECK(read(ends[0], &event, 1) == 1);
    may_meddle = 1;
    for (int round = 0; round < 20; round++) CHECK(epoll_wait(waiter, &event, 1, 50) == 0);
    is_over = 1;
    kill(child, SIGKILL);
    return pthread_join(thread, NULL) || ok();
}
