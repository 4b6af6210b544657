// Signals that are ignored neither cut a wait short nor keep it from ending.
#include "check.h"
#include <sys/epoll.h>
#include <time.h>

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

int main(void) {
    struct epoll_event event;
    struct timespec pause = {0, 200000000};
    sigset_t none;
    pid_t parent = getpid(), child = fork();
    while (child == 0 && kill(parent, SIGWINCH) == 0) usleep(20000);
    if (child == 0) _exit(0);
    double start = seconds();
    sigemptyset(&none);
    CHECK(epoll_wait(epoll_create1(0), &event, 1, 200) == 0 && seconds() - start >= 0.199);
    CHECK(sigtimedwait(&none, NULL, &pause) == -1 && errno == EAGAIN && seconds() - start >= 0.399);
    CHECK(nanosleep(&pause, NULL) == 0 && seconds() - start >= 0.599);
    CHECK(kill(child, SIGKILL) == 0);
    return ok();
}
