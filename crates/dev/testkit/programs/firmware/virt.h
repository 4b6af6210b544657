/* Turns off QEMU's RISC-V virt. Newer versions let it run on for a while, so it then sleeps for good. */
static inline void turn_off(void) {
    __asm volatile("csrw mie, zero; sw %0, 0(%1); wfi" ::"r"(0x5555), "r"(0x100000) : "memory");
    __builtin_unreachable();
}
