// Instructions that depend on their own address, or have only a short form.
#include "check.h"

static volatile long value = 5;
static long (*volatile pointer)(const char *) = atol;
static __thread long (*volatile in_thread)(const char *) = atol;

int main(void) {
    long a = 0, c = 10, here = 0, there = 0;
    __asm__ volatile("1: add $3, %0; loop 1b; jrcxz 2f; ud2; 2: inc %1; jrcxz 3f; inc %0; 3:" : "+a"(a), "+c"(c));
    CHECK(a == 31 && c == 1);
    __asm__ volatile("sub $128, %%rsp; call 1f; 1: pop %0; lea 1b(%%rip), %1\n"
                     "push $0; push $0; call 2f; jmp 3f; 2: ret $16; 3: add $128, %%rsp"
                     : "=&r"(here), "=&r"(there));
    CHECK(here == there);
    __asm__ volatile("sub $128, %%rsp; pushq %1; popq %0; imul $3, %1, %%rsi; xchg %%rsi, %1\n"
                     "addq $0x1234, %1; movq %1, %%xmm9; movq %%xmm9, %%rdi; lock xadd %%rdi, %1\n"
                     "add $128, %%rsp"
                     : "=&r"(a), "+m"(value)
                     :
                     : "rsi", "rdi", "xmm9");
    CHECK(a == 5 && value == 2 * (15 + 0x1234));
    if (__builtin_cpu_supports("bmi2")) {
        __asm__ volatile("mov $2, %%edx; mulx %1, %%rsi, %%rdi; lea (%%rsi, %%rdi), %0"
                         : "=r"(a)
                         : "m"(value)
                         : "rdx", "rsi", "rdi");
        CHECK(a == 2 * value);
    }
    CHECK(pointer("12") == 12 && in_thread("13") == 13);
    return ok();
}
