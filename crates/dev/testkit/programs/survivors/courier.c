// Threads that check their own transfers, waits and signals until there is a file named "stop".
#include "../behaviours/check.h"
#include "../behaviours/mixer.h"

#include <dlfcn.h>
#include <sys/epoll.h>
#include <sys/socket.h>

enum { SIZE = 1 << 19 };

static char pattern[SIZE];
static int ends[2];
static uint64_t expected;

static void on_alarm(int signal, siginfo_t *details, void *context) {
    (void)signal, (void)details;
    Dl_info module;
    CHECK(dladdr((void *)REGISTER(context, RIP), &module) != 0);
}

static void *send_all(void *argument) {
    for (;;) CHECK(write(ends[0], pattern, SIZE) == SIZE);
    return argument;
}

static void *receive_all(void *argument) {
    static char bytes[SIZE];
    for (;; usleep(3000)) CHECK(recv(ends[1], bytes, SIZE, MSG_WAITALL) == SIZE && memcmp(bytes, pattern, SIZE) == 0);
    return argument;
}

static void *compute(void *argument) {
    CHECK(mix(20000) == expected);
    return argument;
}

static void *churn(void *argument) {
    struct epoll_event event;
    for (int waiter = epoll_create1(0);;) {
        pthread_t thread;
        CHECK(pthread_create(&thread, NULL, compute, NULL) == 0 && pthread_join(thread, NULL) == 0);
        CHECK(epoll_wait(waiter, &event, 1, 2) == 0);
        pid_t child = fork();
        if (child == 0) _exit(mix(20000) != expected);
        CHECK(status_of(child) == 0);
    }
    return argument;
}

int main(void) {
    void *(*const jobs[])(void *) = {send_all, receive_all, churn};
    pthread_t thread;
    sigset_t alarms;
    for (long i = 0; i < SIZE; i++) pattern[i] = (char)(i * i % 251);
    expected = mix(20000);
    sigemptyset(&alarms);
    sigaddset(&alarms, SIGALRM);
    CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0 && pthread_sigmask(SIG_BLOCK, &alarms, NULL) == 0);
    for (int i = 0; i < 3; i++) CHECK(pthread_create(&thread, NULL, jobs[i], NULL) == 0);
    handle(SIGALRM, on_alarm, SA_RESTART);
    pthread_sigmask(SIG_UNBLOCK, &alarms, NULL);
    alarm_every(5000);
    CHECK(write(1, "ready\n", 6) == 6);
    while (access("stop", F_OK) != 0) compute(NULL);
    _exit(ok());
}
