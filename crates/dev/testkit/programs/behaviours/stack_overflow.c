// An overflow of the stack is caught on an alternate one.
#include "check.h"
#include <setjmp.h>

static sigjmp_buf escape;

static void on_fault(int signal, siginfo_t *details, void *context) {
    (void)signal;
    CHECK((greg_t)details->si_addr == REGISTER(context, RSP) - 8);
    siglongjmp(escape, 1);
}

void forever(void);
__asm__(".text; .type forever, @function; forever: call forever; .size forever, . - forever");

int main(void) {
    static char room[1 << 17];
    CHECK(sigaltstack(&(stack_t){.ss_sp = room, .ss_size = sizeof room}, NULL) == 0);
    handle(SIGSEGV, on_fault, SA_ONSTACK);
    if (!sigsetjmp(escape, 1)) forever();
    return ok();
}
