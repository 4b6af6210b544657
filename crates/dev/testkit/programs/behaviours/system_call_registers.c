// syscall leaves its return address in RCX and the flags in R11, and changes no others.
#include "check.h"

#define TRY(number)                                                                                \
    do {                                                                                           \
        long result = number, rcx, next, r11, flags, rdx = 0x77, rsi = 0, rdi = 0;                 \
        __asm__ volatile("sub $128, %%rsp; stc; syscall; 1: pushf; pop %3; add $128, %%rsp\n"      \
                         "mov %%r11, %2; lea 1b(%%rip), %4"                                        \
                         : "+a"(result), "=&c"(rcx), "=&r"(r11), "=&r"(flags), "=&r"(next),        \
                           "+d"(rdx), "+S"(rsi), "+D"(rdi)                                         \
                         :                                                                         \
                         : "r11", "memory");                                                       \
        CHECK(rcx == next && r11 == flags && (flags & 1) && rdx == 0x77 && !rsi && !rdi);          \
    } while (0)

int main(void) {
    TRY(SYS_getpid);
    TRY(SYS_munmap);
    TRY(SYS_execve);
    return ok();
}
