// Single-steps itself.
#include "../behaviours/check.h"

static volatile int steps;

static void on_trap(int signal, siginfo_t *details, void *context) {
    (void)signal, (void)details;
    if (++steps == 4) REGISTER(context, EFL) &= ~0x100;
}

int main(void) {
    handle(SIGTRAP, on_trap, 0);
    __asm__ volatile("sub $128, %rsp; pushf; orl $0x100, (%rsp); popf; nop; nop; nop; nop; add $128, %rsp");
    CHECK(steps == 4);
    return ok();
}
