// Code may change while it is not executable, and faults if it is run then.
#include "check.h"
#include <setjmp.h>

static sigjmp_buf escape;
static unsigned char *code;

static void on_fault(int signal, siginfo_t *details, void *context) {
    (void)signal;
    CHECK(details->si_addr == code && REGISTER(context, RIP) == (greg_t)code);
    siglongjmp(escape, 1);
}

static int faults(void) { return sigsetjmp(escape, 1) ? 1 : run(code) < 0; }

int main(void) {
    code = map_page(PROT_READ | PROT_WRITE);
    handle(SIGSEGV, on_fault, 0);
    for (int i = 0; i < 20; i++) {
        write_constant(code, i);
        CHECK(faults());
        CHECK(mprotect(code, PAGE, PROT_READ | PROT_EXEC) == 0 && run(code) == i);
        CHECK(mprotect(code, PAGE, PROT_READ | PROT_WRITE) == 0);
    }
    unsigned char *other = map_page(PROT_READ | PROT_WRITE);
    write_constant(other, 77);
    CHECK(mprotect(code, PAGE, PROT_EXEC) == 0 && run(code) == 19);
    CHECK(mprotect(other, PAGE, PROT_READ | PROT_EXEC) == 0);
    CHECK(mremap(other, PAGE, PAGE, MREMAP_FIXED | MREMAP_MAYMOVE, code) == code && run(code) == 77);
    CHECK(munmap(code, PAGE) == 0 && faults());
    return ok();
}
