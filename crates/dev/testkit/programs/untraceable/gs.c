// Keeps data at the GS base.
#include "../behaviours/check.h"
#include <asm/prctl.h>

int main(void) {
    static long data = 42;
    long value = 0;
    CHECK(syscall(SYS_arch_prctl, ARCH_SET_GS, &data) == 0);
    __asm__ volatile("mov %%gs:0, %0" : "=r"(value));
    CHECK(value == 42);
    return ok();
}
