/* Two tasks that take turns by a function of their own, and make system calls. There is no kernel.
 * On AArch64 and RISC-V any further CPU runs second_cpu. */
#include "board.h"

typedef unsigned long word;

volatile unsigned sink, has_helped;
word stacks[3][512] __attribute__((aligned(16)));
static word *saved[3];
void swap(word **from, word *to), system_call(void);

KEPT unsigned fib(unsigned n) {
    if (n < 2) return n;
    unsigned first = fib(n - 1);
    sink = first;
    return sink = first + fib(n - 2);
}

KEPT void serve(void) { sink++; }

KEPT void yield(int from) {
    swap(&saved[from], saved[!from]);
    sink++;
}

KEPT void ping_step(void) {
    system_call();
    yield(0);
    sink++;
}

KEPT void pong_step(void) {
    sink = fib(5);
    yield(1);
    sink--;
}

KEPT void finish(void) {
    for (;;) sink++;
}

KEPT void ping(void) {
    for (int round = 0; round < 50; round++) ping_step();
    while (has_helped + 1 < CPUS) continue;
    finish();
}

KEPT void pong(void) {
    for (;;) pong_step();
}

KEPT void second_cpu(void) {
    sink = fib(10);
    has_helped = 1;
    for (;;) __asm volatile("" ::: "memory");
}

void start_second_cpu(void);

KEPT int main(void) {
    if (CPUS > 1) start_second_cpu();
    for (int task = 0; task < 2; task++) {
        /* swap() restores at most 16 registers. Each gets the entry, the return address among them. */
        saved[task] = &stacks[task][512 - 32];
        for (int at = 0; at < 16; at++) saved[task][at] = (word)(task ? pong : ping);
    }
    swap(&saved[2], saved[0]);
    return 0;
}

#define FUNCTION(name) ".text\n.balign 4\n.global " name "\n.type " name ", %function\n" name ":\n"
#define RESET ".section .first, \"ax\"\n.global reset\n.type reset, %function\n"

#if defined __aarch64__
__asm(RESET "reset: ldr x0, =stack_top; mov sp, x0; adr x0, vectors; msr vbar_el1, x0; bl main\n.ltorg\n"
      ".balign 2048\nvectors: .skip 0x200\nb trap\n"
      FUNCTION("trap") "str x30, [sp, -16]!; bl serve; ldr x30, [sp], 16; eret\n"
      FUNCTION("system_call") "svc 0; ret\n"
      FUNCTION("start_second_cpu") "ldr x0, =0xc4000003; mov x1, 1; adr x2, second_reset; hvc 0; ret\n"
      FUNCTION("second_reset") "ldr x0, =stacks + 3 * 4096; mov sp, x0; bl second_cpu\n"
      FUNCTION("swap") "stp x19, x30, [sp, -32]!; stp x20, x21, [sp, 16]; mov x2, sp; str x2, [x0]\n"
      "mov sp, x1; ldp x20, x21, [sp, 16]; ldp x19, x30, [sp], 32; ret\n");
#elif defined __arm__
__asm(".arm\n" RESET "reset: ldr sp, =stack_top; ldr r0, =vectors; mcr p15, 0, r0, c12, c0, 0; bl main\n.ltorg\n"
      ".balign 32\nvectors: nop; nop; b trap\n"
      FUNCTION("trap") "push {r0, lr}; bl serve; ldm sp!, {r0, pc}^\n"
      FUNCTION("system_call") "push {r0, lr}; svc 0; pop {r0, pc}\n"
      FUNCTION("swap") "push {r3-r11, lr}; str sp, [r0]; mov sp, r1; pop {r3-r11, pc}\n.thumb");
#elif defined __riscv
__asm(RESET "reset: bnez a0, 1f; la sp, stack_top; la t0, trap; csrw mtvec, t0; call main\n"
      "1: la sp, stacks + 3 * 4096; call second_cpu\n"
      FUNCTION("trap") "mv t6, ra; call serve; mv ra, t6; csrr t0, mepc; addi t0, t0, 4; csrw mepc, t0; mret\n"
      FUNCTION("system_call") "ecall; ret\n"
      FUNCTION("start_second_cpu") "ret\n"
      FUNCTION("swap") "addi sp, sp, -32; sd ra, 0(sp); sd s0, 8(sp); sd s1, 16(sp); sd s2, 24(sp); sd sp, 0(a0)\n"
      "mv sp, a1; ld ra, 0(sp); ld s0, 8(sp); ld s1, 16(sp); ld s2, 24(sp); addi sp, sp, 32; ret\n");
#else
/* A multiboot image that goes to long mode with one large page, and has one gate. */
__asm(RESET ".code32\nheader: .long 0x1badb002, 0x10000, -0x1badb002 - 0x10000, header, header, 0, stack_top, reset\n"
      "reset: movl $0x2003, 0x1000; movl $0x3003, 0x2000; movl $0x83, 0x3000\n"
      "xor %eax, %eax; mov %eax, 0x1004; mov %eax, 0x2004; mov %eax, 0x3004\n"
      "mov $0x1000, %eax; mov %eax, %cr3; mov $0x20, %eax; mov %eax, %cr4\n"
      "mov $0xc0000080, %ecx; rdmsr; or $0x100, %eax; wrmsr; lgdt segments\n"
      "mov $0x80000001, %eax; mov %eax, %cr0; ljmp $8, $1f\n.code64\n"
      "1: mov $stack_top, %esp; xor %eax, %eax; mov %eax, %ss; mov $trap, %eax; mov %ax, gate; lidt gates; call main\n"
      ".balign 8\nsegments: .word 15\n.long segments\n.word 0\n.quad 0x209a0000000000\n"
      "gate: .word 0, 8, 0x8e00, 0x10\n.quad 0\ngates: .word 15\n.quad gate\n"
      FUNCTION("trap") "call serve; iretq\n"
      FUNCTION("system_call") "int $0; ret\n"
      FUNCTION("swap") "push %rbx; push %rbp; push %r12; mov %rsp, (%rdi); mov %rsi, %rsp; pop %r12; pop %rbp; pop %rbx; ret\n");
#endif
