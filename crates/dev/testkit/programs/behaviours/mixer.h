// A sum that comes out differently if any register, flag or byte below the stack pointer changes
// under it. It has every kind of branch, and operands relative to the instruction pointer.
#pragma once
#include <dlfcn.h>
#include <stdint.h>

uint64_t mix(uint64_t rounds);
__asm__(".section .rodata; .balign 8; mix_salt: .quad 0x9e3779b97f4a7c15\n"
        ".text; .type mix, @function; mix:\n"
        "mov %rdi, %r8; xor %eax, %eax; mov $1, %ecx; mov $2, %edx; mov $3, %esi; mov $4, %edi\n"
        "mov %rax, -64(%rsp); mov $5, %r10d; mov $6, %r11d; lea mix_step(%rip), %r9\n"
        "1: add mix_salt(%rip), %rax; jc 2f; adc %rcx, %rdx; jmp 3f\n"
        "2: sbb %rdx, %rcx\n"
        "3: call mix_step; adc %rax, %rsi; js 4f; call *%r9\n"
        "4: adc %rsi, -64(%rsp); lea 5f(%rip), %rdi; jmp *%rdi\n"
        "5: seto %dil; movzbl %dil, %edi; adc %rdi, %r10; xor %r10, %r11; add %r11, %rax\n"
        "dec %r8; jnz 1b\n"
        "add -64(%rsp), %rax; add %rcx, %rax; add %rdx, %rax; ret; .size mix, . - mix\n"
        ".type mix_step, @function; mix_step: rcl %rcx; jnc 1f; adc %rdx, %rax\n"
        "1: ret; .size mix_step, . - mix_step");
