// A handler sees the faulting instruction's own address and registers, and can change them.
#include "check.h"

extern const char load[], store[], illegal[], divide[], after_trap[], call[], after[];
static const long constant = 1;
static const char *expected;
static int faults;

static void on_fault(int signal, siginfo_t *details, void *context) {
    CHECK(REGISTER(context, RIP) == (greg_t)expected);
    CHECK(REGISTER(context, RAX) == 0 && REGISTER(context, RCX) == 0x11);
    CHECK(REGISTER(context, RSI) == 0x22 && REGISTER(context, RDI) == 0x33);
    CHECK(REGISTER(context, EFL) & 1);
    CHECK((signal != SIGILL && signal != SIGFPE) || details->si_addr == expected);
    CHECK(expected != store || details->si_addr == &constant);
    REGISTER(context, RIP) = (greg_t)after;
    REGISTER(context, RAX) = ++faults;
}

__attribute__((noipa)) static long provoke(const char *entry) {
    long result;
    __asm__ volatile("xor %%eax, %%eax; mov $0x11, %%ecx; mov $0x22, %%esi; mov $0x33, %%edi\n"
                     "stc; jmp *%1\n"
                     "load: mov (%%rax), %%rax\n"
                     "store: mov %%rcx, %2\n"
                     "illegal: ud2\n"
                     "divide: div %%rax\n"
                     "int3\n"
                     "after_trap: nop\n"
                     "call: call *(%%rax)\n"
                     "after:"
                     : "=&a"(result)
                     : "b"(entry), "m"(constant)
                     : "rcx", "rdx", "rsi", "rdi", "memory");
    return result;
}

int main(void) {
    const int signals[] = {SIGSEGV, SIGILL, SIGFPE, SIGTRAP};
    const char *places[] = {load, store, illegal, divide, after_trap, call};
    for (int i = 0; i < 4; i++) handle(signals[i], on_fault, 0);
    for (int i = 0; i < 6; i++) {
        expected = places[i];
        CHECK(provoke(expected - (expected == after_trap)) == i + 1);
    }
    return ok();
}
