// Each program here checks one thing that the kernel or the CPU does, and prints "ok" if it holds.
#pragma once
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <ucontext.h>
#include <unistd.h>

#define CHECK(condition) check(!!(condition), #condition, __LINE__)
#define REGISTER(context, name) (((ucontext_t *)(context))->uc_mcontext.gregs[REG_##name])
enum { PAGE = 4096 };

static inline void check(int holds, const char *what, int line) {
    if (!holds) {
        fprintf(stderr, "line %d: %s does not hold (errno %d)\n", line, what, errno);
        _exit(99);
    }
}

static inline int ok(void) { return write(1, "ok\n", 3) != 3; }

static inline void handle(int signal, void (*handler)(int, siginfo_t *, void *), int flags) {
    struct sigaction action;
    memset(&action, 0, sizeof action);
    action.sa_sigaction = handler;
    action.sa_flags = SA_SIGINFO | flags;
    CHECK(sigaction(signal, &action, NULL) == 0);
}

static inline void alarm_every(long microseconds) {
    struct itimerval timer = {{0, microseconds}, {0, microseconds}};
    CHECK(setitimer(ITIMER_REAL, &timer, NULL) == 0);
}

static inline int status_of(pid_t child) {
    int status = 0;
    CHECK(child > 0 && waitpid(child, &status, __WALL) == child);
    return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

static inline unsigned char *map_page(int protection) {
    void *page = mmap(NULL, PAGE, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(page != MAP_FAILED);
    return (unsigned char *)page;
}

// Writes `mov $value, %eax; ret`.
static inline void write_constant(unsigned char *code, int value) {
    code[0] = 0xb8;
    memcpy(code + 1, &value, 4);
    code[5] = 0xc3;
}

static inline int run(const unsigned char *code) { return ((int (*)(void))(uintptr_t)code)(); }
