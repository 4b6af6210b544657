/* A Cortex-M3 with memory at 0 and at 0x20000000, as on QEMU's mps2-an385. */
#include "FreeRTOSConfig.h"
#include "board.h"

#define WORD(address) (*(volatile unsigned *)(address))
#define ENABLE WORD(0xe000e100)
#define PEND WORD(0xe000e200)
#define PRIORITIES WORD(0xe000e400)

extern char stack_top[];
void vPortSVCHandler(void), xPortPendSVHandler(void), xPortSysTickHandler(void);

void power_off(void) {
    register unsigned call __asm("r0") = 0x18, reason __asm("r1") = 0x20026;
    __asm volatile("bkpt 0xab" ::"r"(call), "r"(reason));
}

void print(char letter) {
    WORD(0x40004010) = 16, WORD(0x40004008) = 1;
    WORD(0x40004000) = (unsigned)letter;
}

/* The timer starts at its first use, and counts down at 25 MHz. */
unsigned now_ns(void) {
    if (!WORD(0x40001000)) WORD(0x40001008) = ~0u, WORD(0x40001000) = 1;
    return ~WORD(0x40001004) * 40;
}

static void pend(unsigned interrupt) {
    PEND = 1u << interrupt;
    __asm volatile("dsb; isb" ::: "memory");
}

KEPT void inner_handler(void) { inner_work(); }

KEPT void outer_handler(void) {
    pend(1);
    outer_work();
}

void nest_interrupts(void) { pend(0); }

#if !configUSE_TICKLESS_IDLE
/* Renode's SysTick starts late unless the reload value comes before the counter is cleared. */
void vPortSetupTimerInterrupt(void) {
    WORD(0xe000e014) = configCPU_CLOCK_HZ / configTICK_RATE_HZ - 1;
    WORD(0xe000e018) = 0;
    WORD(0xe000e010) = 7;
}
#endif

KEPT void reset(void) {
    PRIORITIES = 0x2040;
    ENABLE = 3;
    main();
}

__attribute__((section(".first"), used)) void *const vectors[] = {
    stack_top, reset, [11] = vPortSVCHandler, [14] = xPortPendSVHandler, xPortSysTickHandler, outer_handler, inner_handler};
