// Children end while their parent's threads wait. Nothing handles SIGCHLD, so no wait is cut short,
// though the thread that takes the signal may not be the one that it has woken.
#include "check.h"

#include <sys/epoll.h>

static void *work(void *argument) {
    int waiter = epoll_create1(0);
    struct epoll_event event;
    for (int round = 0; round < 150; round++) {
        pid_t child = fork();
        if (child == 0) _exit(usleep(2000));
        CHECK(epoll_wait(waiter, &event, 1, 8) == 0 && status_of(child) == 0);
    }
    return argument;
}

int main(void) {
    pthread_t threads[3];
    for (int i = 0; i < 3; i++) CHECK(pthread_create(&threads[i], NULL, work, NULL) == 0);
    for (int i = 0; i < 3; i++) CHECK(pthread_join(threads[i], NULL) == 0);
    // Nor is a thread starved that is woken again and again in one call.
    pid_t child = fork();
    for (int i = 0; i < 4 && child == 0; i++) usleep(400000), kill(getppid(), SIGWINCH);
    if (child == 0) _exit(0);
    return status_of(child) || ok();
}
