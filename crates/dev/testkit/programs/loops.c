/* loops divide|fma MS: runs a loop of ten known instructions. */
#include "spin.h"
#include <stdlib.h>
#include <string.h>

#if defined(__x86_64__)
/* One divide, which waits for the one before, and nine integer instructions. */
FRAME void divide_loop(long count) {
    static const double operands[2] = {1.2345678912345, 1.0000000001};
    __asm__ volatile("vbroadcastsd (%1), %%ymm0; vbroadcastsd 8(%1), %%ymm1; .p2align 6\n"
                     "1: vdivpd %%ymm1, %%ymm0, %%ymm0\n"
                     "add $1, %%r8; add $3, %%r9; xor %%r8, %%r10; add $5, %%r11\n"
                     "xor %%r9, %%rax; add $7, %%rdx; add $9, %%rcx; dec %0; jnz 1b; vzeroupper"
                     : "+r"(count)
                     : "r"(operands)
                     : "rax", "rcx", "rdx", "r8", "r9", "r10", "r11", "xmm0", "xmm1", "cc");
}

/* Eight 256-bit instructions, of which four are fused multiply-adds. */
FRAME void fma_loop(long count) {
    static const float zeros[16];
    __asm__ volatile("vzeroall\n"
                     "1: vmovups (%1), %%ymm0; vmovups 32(%1), %%ymm1\n"
                     "vfmadd231ps %%ymm0, %%ymm1, %%ymm2; vfmadd231ps %%ymm0, %%ymm1, %%ymm3\n"
                     "vfmadd231ps %%ymm0, %%ymm1, %%ymm4; vfmadd231ps %%ymm0, %%ymm1, %%ymm5\n"
                     "vpxor %%ymm0, %%ymm6, %%ymm6; vpxor %%ymm1, %%ymm7, %%ymm7\n"
                     "dec %0; jnz 1b; vzeroupper"
                     : "+r"(count)
                     : "r"(zeros)
                     : "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "cc");
}
#else
FRAME void divide_loop(long count) {
    __asm__ volatile("fmov v0.2d, #1.5; fmov v1.2d, #1.0\n"
                     "1: fdiv v0.2d, v0.2d, v1.2d\n"
                     "add x9, x9, 1; add x10, x10, 3; eor x11, x11, x9; add x12, x12, 5\n"
                     "eor x13, x13, x10; add x14, x14, 7; add x15, x15, 9; subs %0, %0, 1; b.ne 1b"
                     : "+r"(count)
                     :
                     : "x9", "x10", "x11", "x12", "x13", "x14", "x15", "v0", "v1", "cc");
}

FRAME void fma_loop(long count) {
    static const float zeros[8];
    __asm__ volatile("1: ldr q0, [%1]; ldr q1, [%1, 16]\n"
                     "fmla v2.4s, v0.4s, v1.4s; fmla v3.4s, v0.4s, v1.4s\n"
                     "fmla v4.4s, v0.4s, v1.4s; fmla v5.4s, v0.4s, v1.4s\n"
                     "eor v6.16b, v6.16b, v0.16b; eor v7.16b, v7.16b, v1.16b\n"
                     "subs %0, %0, 1; b.ne 1b"
                     : "+r"(count)
                     : "r"(zeros)
                     : "v0", "v1", "v2", "v3", "v4", "v5", "v6", "v7", "cc");
}
#endif

int main(int argc, char **argv) {
    if (argc != 3)
        return 2;
    void (*loop)(long) = strcmp(argv[1], "divide") == 0 ? divide_loop : fma_loop;
    for (double until = cpu_ms() + atof(argv[2]); cpu_ms() < until;)
        loop(500000);
    return 0;
}
