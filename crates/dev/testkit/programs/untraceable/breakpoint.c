// Has a breakpoint that its file has not, as a uprobe would put there.
#include "../behaviours/check.h"

__attribute__((noipa)) static int probed(void) { return 1; }

static void on_trap(int signal, siginfo_t *details, void *context) {
    (void)signal, (void)details, (void)context;
    _exit(ok());
}

int main(void) {
    void *page = (void *)((uintptr_t)probed & -(uintptr_t)PAGE);
    handle(SIGTRAP, on_trap, 0);
    CHECK(mprotect(page, PAGE, PROT_READ | PROT_WRITE | PROT_EXEC) == 0);
    *(volatile unsigned char *)(uintptr_t)probed = 0xcc;
    CHECK(mprotect(page, PAGE, PROT_READ | PROT_EXEC) == 0);
    return probed();
}
