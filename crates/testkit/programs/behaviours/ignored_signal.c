// A signal that is ignored does not cut a wait short.
#include "check.h"
#include <sys/epoll.h>

static void signal_soon(void) {
    if (fork() == 0) {
        usleep(30000);
        _exit(kill(getppid(), SIGWINCH));
    }
}

int main(void) {
    struct epoll_event event;
    struct timespec pause = {0, 200000000};
    signal_soon();
    CHECK(epoll_wait(epoll_create1(0), &event, 1, 200) == 0);
    signal_soon();
    CHECK(nanosleep(&pause, NULL) == 0);
    return ok();
}
