/* A RISC-V program that copies itself 16 MiB up, as a boot loader does, and goes on in the copy. */
#include "virt.h"

#define KEPT __attribute__((noipa))

void reset(void);

KEPT void step(void) {
    for (volatile int turn = 0; turn < 20; turn++) continue;
}

KEPT void in_the_copy(void) {
    for (int round = 0; round < 300; round++) step();
    turn_off();
}

KEPT void start(void) {
    step();
    for (volatile char *byte = (char *)reset; byte < (char *)reset + 4096; byte++) byte[1 << 24] = *byte;
    __asm volatile(".insn i 0x0f, 1, x0, x0, 0" ::: "memory"); /* fence.i */
    ((void (*)(void))((char *)in_the_copy + (1 << 24)))();
}

__attribute__((naked, section(".first"))) void reset(void) { __asm("la sp, stack_top; call start"); }
