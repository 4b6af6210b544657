// Calls of known shapes and numbers.
// usage: shapes recursion|tail|longjmp|contexts|signals|spin|crash|library [ROUNDS]
#define _GNU_SOURCE
#include <dlfcn.h>
#include <setjmp.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>
#include <unistd.h>

#define FUNCTION __attribute__((noipa))
// Keeps the call before it from being a tail call.
#define AFTERWARDS __asm__ volatile("")

static long rounds = 10;
static volatile long sink;
static long *volatile unset;

FUNCTION static void leaf(void) { sink++; }

FUNCTION static long fibonacci(long n) {
    if (n < 2) return n;
    long sum = fibonacci(n - 1) + fibonacci(n - 2);
    __asm__ volatile("" : "+r"(sum));
    return sum;
}

FUNCTION static void odd(long n);
FUNCTION static void even(long n) { n ? odd(n - 1) : leaf(); }
FUNCTION static void odd(long n) { n ? even(n - 1) : leaf(); }

static jmp_buf escape;
FUNCTION static void dive(int depth) {
    if (depth == 0 && sink >= 0) longjmp(escape, 1);
    if (depth > 0) dive(depth - 1);
    AFTERWARDS;
}
FUNCTION static void catcher(void) {
    if (!setjmp(escape)) dive(3);
    leaf();
    AFTERWARDS;
}

static ucontext_t scheduler, tasks[2];
FUNCTION static void yield(int task) {
    swapcontext(&tasks[task], &scheduler);
    AFTERWARDS;
}
FUNCTION static void produce(void) {
    for (;;) yield(0), leaf();
}
FUNCTION static void consume(void) {
    for (;;) yield(1), fibonacci(1);
}
FUNCTION static void schedule(void) {
    static char stacks[2][1 << 16];
    for (int task = 0; task < 2; task++) {
        getcontext(&tasks[task]);
        tasks[task].uc_stack = (stack_t){.ss_sp = stacks[task], .ss_size = sizeof stacks[task]};
        makecontext(&tasks[task], task ? consume : produce, 0);
    }
    for (long turn = 0; turn < 2 * (rounds + 1); turn++) swapcontext(&scheduler, &tasks[turn % 2]);
}

FUNCTION static void on_signal(int signal) {
    (void)signal;
    leaf();
    AFTERWARDS;
}
FUNCTION static void signaller(void) {
    signal(SIGUSR1, on_signal);
    for (long round = 0; round < rounds; round++) raise(SIGUSR1);
}

// It has no conditional branch, and ends when it walks off its page.
FUNCTION static void spin(volatile char *byte) {
    for (;;) *byte++ = 1;
}

FUNCTION static long crash(volatile long *nowhere) {
    leaf();
    return *nowhere + 1; // the crash
}

int main(int count, char **words) {
    const char *shape = count > 1 ? words[1] : "";
    if (count > 2) rounds = atol(words[2]);
    if (!strcmp(shape, "recursion")) sink = fibonacci(rounds);
    if (!strcmp(shape, "tail")) even(2 * rounds);
    for (long round = 0; round < rounds && !strcmp(shape, "longjmp"); round++) catcher();
    if (!strcmp(shape, "contexts")) schedule();
    if (!strcmp(shape, "signals")) signaller();
    if (!strcmp(shape, "spin")) spin((char *)sbrk(0) + (-(long)sbrk(0) & 4095) - rounds);
    if (!strcmp(shape, "crash")) sink = crash(unset);
#ifndef STATIC
    for (long round = 0; round < rounds && !strcmp(shape, "library"); round++) {
        sink = (long)((double (*)(double))dlsym(dlopen("libm.so.6", RTLD_LAZY), "cbrt"))(8) + getppid();
    }
#endif
    AFTERWARDS;
    return 0;
}
