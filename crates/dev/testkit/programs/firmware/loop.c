/* A Cortex-M with a main loop, a tick and no RTOS, in code that leaves functions in odd ways. */
#include <stdarg.h>

#define KEPT __attribute__((noipa))
#define SYSTICK ((volatile unsigned *)0xe000e010)

extern char stack_top[];
static void *place[5];
volatile unsigned sink, ticks;

KEPT void finish(void) {
    for (;;) __asm volatile("wfi");
}

KEPT void tick(void) { ticks++; }

KEPT void work(unsigned steps) {
    while (steps--) sink++;
}

#ifdef SLEEPY
KEPT void sections(void) {
    __asm volatile("msr basepri, %0; cpsid i; cpsie i" ::"r"(0x40));
    work(1000);
    __asm volatile("msr basepri, %0" ::"r"(0));
}

/* As in uC/OS-III, the threshold comes from a register, and sections nest. */
__attribute__((naked, noipa)) unsigned raise(__attribute__((unused)) unsigned level) {
    __asm("cpsid i; push {r1}; mrs r1, basepri; msr basepri, r0; dsb; isb; mov r0, r1; pop {r1}; cpsie i; bx lr");
}

KEPT void restore(unsigned level) { __asm volatile("msr basepri, %0" ::"r"(level)); }

KEPT void nested(void) {
    unsigned outer = raise(0x40);
    restore(raise(0x40));
    work(2000);
    restore(outer);
    work(4000);
    sink++;
}

/* QEMU redoes the store to the device alone, after the push has run. */
__attribute__((naked, noipa)) void poke(__attribute__((unused)) volatile unsigned *device) {
    __asm("push {r4, lr}; movs r4, #0; str r4, [r0]; pop {r4, pc}");
}

KEPT void release(void) { sink++; }

KEPT void nap(void) { __asm volatile("wfi"); }

KEPT void reset(void) {
    sections();
    nested();
    poke(&SYSTICK[2]);
    SYSTICK[1] = 25000 - 1;
    SYSTICK[0] = 7;
    while (ticks < 50) {
        __asm volatile("wfi");
#ifdef NAPS
        /* Now and then it starts a job, and sleeps in the middle of that. */
        if (ticks % 10 == 0) release(), nap();
#endif
    }
    (void)place;
    finish();
}
#else
KEPT void choose(unsigned which) {
    switch (which) {
    case 0: work(1); break;
    case 1: sink = 9; break;
    case 2: sink ^= 3; break;
    case 3: sink += 77; break;
    case 4: sink *= 3; break;
    case 5: sink |= 64; break;
    }
}

KEPT void add(int first, ...) {
    va_list rest;
    va_start(rest, first);
    sink += va_arg(rest, unsigned);
    va_end(rest);
}

KEPT void escape(void) { __builtin_longjmp(place, 1); }

KEPT void attempt(void) {
    if (!__builtin_setjmp(place)) escape();
}

KEPT void reset(void) {
    SYSTICK[1] = 53;
    SYSTICK[0] = 7;
    for (unsigned round = 0; round < 4000; round++) {
        choose(round & 7);
        add(1, round);
        attempt();
    }
    finish();
}
#endif

__attribute__((section(".first"), used)) void *const vectors[] = {stack_top, reset, [15] = tick};
