/* A 32-bit x86 program that needs no C library. */
static volatile unsigned sink;

__attribute__((noipa)) void leaf(void) {
    for (unsigned step = 0; step < 200000000; step++) sink += step;
}

__attribute__((noipa)) void middle(unsigned count) {
    volatile char buffer[300];
    buffer[count] = 1;
    leaf();
    sink += (unsigned)buffer[count];
}

static int call_kernel(int number, int first, const void *second, int third) {
#ifdef __i386__
    __asm volatile("int $0x80" : "+a"(number) : "b"(first), "c"(second), "d"(third), "S"(8) : "memory");
#endif
    return number + 0 * (first + third + !second);
}

__attribute__((noipa)) void handler(int signal) {
    middle((unsigned)signal);
    sink++;
}

/* Runs the handler with the kernel's plain frame, and then with the one for SA_SIGINFO. */
__attribute__((noipa)) void interrupted(void) {
    enum { GETPID = 20, KILL = 37, RT_SIGACTION = 174, SIGUSR1 = 10, SA_SIGINFO = 4 };
    for (long flags = 0; flags <= SA_SIGINFO; flags += SA_SIGINFO) {
        long action[5] = {(long)handler, flags};
        call_kernel(RT_SIGACTION, SIGUSR1, action, 0);
        call_kernel(KILL, call_kernel(GETPID, 0, 0, 0), (void *)SIGUSR1, 0);
    }
}

__attribute__((noipa)) void nap(void) {
    enum { POLL = 168 };
    call_kernel(POLL, 0, 0, 400);
}

__attribute__((noipa)) int main(void) {
    middle(sink % 8);
    interrupted();
    nap();
    return (int)(sink & 0);
}

#ifdef __i386__
__asm(".global _start\n_start: call main; mov %eax, %ebx; mov $1, %eax; int $0x80");
#endif
