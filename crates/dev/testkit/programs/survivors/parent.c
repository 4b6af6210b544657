// Children end all the time, while another thread is part-way through a transfer. Nothing handles SIGCHLD.
#include "../behaviours/check.h"

#include <sys/socket.h>

enum { PIECES = 8 };

static int ends[2];

static void *feed(void *argument) {
    for (;; usleep(200)) CHECK(write(ends[1], "", 1) == 1);
    return argument;
}

static void *start_children(void *argument) {
    for (unsigned round = 0;; round++, usleep(300)) {
        if (fork() == 0) _exit(usleep(round * 7919 % 40000));
        while (waitpid(-1, NULL, WNOHANG) > 0) continue;
    }
    return argument;
}

static void *await_stop(void *argument) {
    usleep(50000);
    CHECK(write(1, "ready\n", 6) == 6);
    while (access("stop", F_OK) != 0) usleep(1000);
    _exit(ok());
    return argument;
}

// The first thread is the one that the kernel wakes for a signal that it cannot give to a stopped parent.
int main(void) {
    void *(*const jobs[])(void *) = {feed, start_children, await_stop};
    pthread_t thread;
    CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
    for (int i = 0; i < 3; i++) CHECK(pthread_create(&thread, NULL, jobs[i], NULL) == 0);
    for (char bytes[PIECES];; usleep(300)) CHECK(recv(ends[0], bytes, PIECES, MSG_WAITALL) == PIECES);
}
