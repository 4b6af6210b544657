/* A RISC-V hart in machine mode, as on QEMU's virt. */
#include "board.h"
#include "virt.h"

#define SOFTWARE_INTERRUPT (*(volatile unsigned *)0x2000000)
#define SWAP(name, value) __asm volatile("csrrw %0, " name ", %0" : "+r"(value))

void power_off(void) { turn_off(); }

void print(char letter) { *(volatile char *)0x10000000 = letter; }

unsigned now_ns(void) { return *(volatile unsigned *)0x200bff8 * 100; }

__attribute__((interrupt, aligned(4))) void inner_handler(void) {
    SOFTWARE_INTERRUPT = 0;
    inner_work();
}

/* The tick's handler is the outer one. */
KEPT void nest_interrupts(void) {
    unsigned long vector = (unsigned long)inner_handler, sources = 8, resume = 0, status;
    __asm volatile("csrr %0, mstatus" : "=r"(status));
    SWAP("mtvec", vector);
    SWAP("mie", sources);
    SWAP("mepc", resume);
    SOFTWARE_INTERRUPT = 1;
    __asm volatile("csrsi mstatus, 8");
    while (SOFTWARE_INTERRUPT) continue;
    SWAP("mstatus", status);
    SWAP("mepc", resume);
    SWAP("mie", sources);
    SWAP("mtvec", vector);
    outer_work();
}

__attribute__((naked, section(".first"))) void reset(void) {
    __asm("la sp, stack_top; la t0, freertos_risc_v_trap_handler; csrw mtvec, t0; call main");
}
