/*
 * calls check MS: makes the system calls that a careless tracer disturbs, and fails if one is.
 * calls poll MS: the same for a rapid stream of short waits, during which it is not followed.
 * calls pestered MS: waits again and again while a child sends it a signal that it ignores.
 * calls storm COUNT: makes that many trivial system calls.
 * calls sandbox COUNT: the same, under a seccomp mode that kills it for nearly any other call.
 */
#include "spin.h"
#include <fcntl.h>
#include <linux/seccomp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : (perror(#condition), exit(1)))

static char buffer[256 << 10];
static volatile sig_atomic_t handled;

static void count_signal(int number) { handled += number == SIGUSR1; }

static void check_signals(int poller) {
    struct epoll_event event;
    int status;
    /* SIGCONT and a child's end do nothing by default, so they must not cut the wait short. */
    if (fork() == 0) {
        sleep_ms(20);
        kill(getppid(), SIGCONT);
        sleep_ms(20);
        _exit(7);
    }
    CHECK(epoll_wait(poller, &event, 1, 100) == 0);
    CHECK(wait(&status) > 0 && WEXITSTATUS(status) == 7);

    pid_t stopped = fork();
    if (stopped == 0) {
        raise(SIGSTOP);
        _exit(8);
    }
    CHECK(waitpid(stopped, &status, WUNTRACED) == stopped && WIFSTOPPED(status));
    sleep_ms(30);
    CHECK(waitpid(stopped, &status, WNOHANG) == 0);
    kill(stopped, SIGCONT);
    CHECK(waitpid(stopped, &status, 0) == stopped && WEXITSTATUS(status) == 8);
}

static void wait_while_pestered(int poller, double ms) {
    pid_t parent = getpid();
    double until = clock_ms(CLOCK_MONOTONIC) + ms;
    if (fork() == 0) {
        while (clock_ms(CLOCK_MONOTONIC) < until && kill(parent, SIGWINCH) == 0)
            continue;
        _exit(0);
    }
    struct epoll_event event;
    while (waitpid(-1, 0, WNOHANG) == 0)
        CHECK(epoll_wait(poller, &event, 1, 5) == 0);
}

int main(int argc, char **argv) {
    CHECK(argc == 3);
    if (strcmp(argv[1], "storm") == 0) {
        for (long left = atol(argv[2]); left > 0; left--)
            CHECK(getppid() > 0);
        return 0;
    }
    if (strcmp(argv[1], "sandbox") == 0) {
        CHECK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_STRICT) == 0);
        for (long left = atol(argv[2]); left > 0; left--)
            CHECK(write(1, "", 0) == 0);
        syscall(SYS_exit, 0);
    }
    int poller = epoll_create1(0), zeros = open("/dev/zero", O_RDONLY), ends[2], sent = 0;
    if (strcmp(argv[1], "pestered") == 0) {
        wait_while_pestered(poller, atof(argv[2]));
        return 0;
    }
    if (strcmp(argv[1], "poll") == 0) {
        for (double until = cpu_ms() + atof(argv[2]); cpu_ms() < until;) {
            struct epoll_event event;
            const struct timespec brief = {0, 1000};
            CHECK(epoll_pwait2(poller, &event, 1, &brief, 0) == 0);
        }
        check_signals(poller);
        return 0;
    }
    check_signals(poller);
    CHECK(pipe(ends) == 0);
    if (fork() == 0) {
        close(ends[1]);
        while (read(ends[0], buffer, 16 << 10) > 0)
            continue;
        _exit(0);
    }
    signal(SIGUSR1, count_signal);
    for (double until = clock_ms(CLOCK_MONOTONIC) + atof(argv[2]); clock_ms(CLOCK_MONOTONIC) < until;) {
        struct epoll_event event;
        CHECK(write(ends[1], buffer, sizeof buffer) == sizeof buffer);
        for (int round = 0; round < 20; round++)
            CHECK(read(zeros, buffer, sizeof buffer) == sizeof buffer);
        CHECK(epoll_wait(poller, &event, 1, 1) == 0);
        CHECK(raise(SIGUSR1) == 0 && handled == ++sent);
    }
    return 0;
}
