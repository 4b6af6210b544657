// With alignment checks on, the program's own unaligned access faults, and no other.
#include "check.h"

extern const char unaligned[], past_unaligned[];
static volatile int faults;

static void on_fault(int signal, siginfo_t *details, void *context) {
    __asm__ volatile("sub $128, %rsp; pushf; andl $~0x40000, (%rsp); popf; add $128, %rsp");
    CHECK(signal == SIGBUS && details->si_code == BUS_ADRALN);
    CHECK(REGISTER(context, RIP) == (greg_t)unaligned);
    REGISTER(context, RIP) = (greg_t)past_unaligned;
    faults++;
}

int main(void) {
    handle(SIGBUS, on_fault, 0);
    __asm__ volatile("sub $128, %%rsp; pushf; orl $0x40000, (%%rsp); popf; mov $9, %%edx\n"
                     "1: call 2f; dec %%edx; jnz 1b; jmp 3f; 2: ret\n"
                     "3: mov $39, %%eax; syscall; unaligned: mov 1(%%rsp), %%rax; past_unaligned:\n"
                     "pushf; andl $~0x40000, (%%rsp); popf; add $128, %%rsp"
                     :
                     :
                     : "rax", "rcx", "rdx", "r11", "memory");
    CHECK(faults == 1);
    return ok();
}
