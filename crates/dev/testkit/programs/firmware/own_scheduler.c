/* A kernel for 64-bit RISC-V with the habits of ThreadX there: tasks and its handler jump to a scheduler, which
 * spins until it can return as a task, so the handler never returns. Like Zephyr it has a bit for being ready,
 * says what a task waits on only after saying that it waits, and has priorities below zero.
 *
 * Its mutex lends no priority. Every 4 ticks of 1 ms, `low` takes that for 1.5 ms. A tick later `high` wants it,
 * and `middle` works for 1 ms. `high` then works for 0.1 ms. */
#include "virt.h"

#define KEPT __attribute__((noipa))
#define TIME (*(volatile unsigned long *)0x200bff8)
#define ALARM (*(volatile unsigned long *)0x2004000)

enum { WAITING = 2, READY = 0x80, FRAME_WORDS = 32, STACK_WORDS = 128, STEPS_A_MS = 15625 };

struct task {
    unsigned long *saved;
    void *awaited;
    const char *label;
    unsigned char flags;
    signed char rank;
};

struct lock {
    unsigned long waiters;
    struct task *owner;
    unsigned long count;
};

struct task *volatile current, *volatile next, *volatile all[3];
volatile struct lock bus;
static volatile struct task tasks[3];
static unsigned long stacks[3][STACK_WORDS] __attribute__((aligned(16)));
static unsigned ticks;
void leave(void), schedule(void), trap(void);

KEPT void finish(void) { turn_off(); }

static void choose(void) {
    next = 0;
    for (int index = 2; index >= 0; index--)
        if (tasks[index].flags & READY) next = all[index];
}

static void wait_on(volatile void *object) {
    __asm volatile("csrci mstatus, 8");
    volatile struct task *self = current;
    self->flags = 0;
    self->flags = WAITING;
    self->awaited = (void *)object;
    choose();
    leave();
}

static void wake(int index) { tasks[index].awaited = 0, tasks[index].flags = READY; }

KEPT void wake_high(void) { wake(0); }

KEPT void tick(void) {
    ALARM += 10000;
    if (++ticks == 41) finish();
    if (ticks % 4 == 1) wake(2);
    if (ticks % 4 == 2) wake_high(), wake(1);
    choose();
}

KEPT void work(unsigned long steps) { __asm volatile("1: addi %0, %0, -1; bnez %0, 1b" : "+r"(steps)); }

KEPT void high(void) {
    for (;;) {
        wait_on(&ticks);
        if (bus.owner) wait_on(&bus);
        work(STEPS_A_MS / 10);
    }
}

KEPT void middle(void) {
    for (;;) {
        wait_on(&ticks);
        work(STEPS_A_MS * PERCENT / 100);
    }
}

KEPT void low(void) {
    for (;;) {
        wait_on(&ticks);
        bus.owner = current, bus.count = 1;
        work(STEPS_A_MS * 3 / 2);
        bus.owner = 0, bus.count = 0;
        wake(0);
    }
}

/* A frame has where to go on at 0, and at 1 whether a trap made it. */
KEPT void create(int index, const char *label, int rank, void (*entry)(void)) {
    unsigned long *frame = &stacks[index][STACK_WORDS - FRAME_WORDS];
    frame[0] = (unsigned long)entry, frame[1] = 1;
    tasks[index].saved = frame, tasks[index].label = label, tasks[index].rank = (signed char)rank;
    wake(index);
    all[index] = (struct task *)&tasks[index];
}

KEPT void start(void) {
    create(0, "high", -2, high);
    create(1, "middle", 3, middle);
    create(2, "low", 9, low);
    ALARM = TIME + 10000;
    __asm volatile("csrw mtvec, %0; csrw mie, %1" ::"r"(trap), "r"(0x80));
    choose();
    schedule();
    finish();
}

#define FUNCTION(name) ".text\n.balign 4\n.global " name "\n" name ":\n"
#define KEPT_ONES(how) ".irp n, 8, 9, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27\n" how " x\\n, 8 * \\n(sp)\n.endr\n"
#define OTHERS(how) ".irp n, 5, 6, 7, 10, 11, 12, 13, 14, 15, 16, 17, 28, 29, 30, 31\n" how " x\\n, 8 * \\n(sp)\n.endr\n" how " ra, 16(sp)\n"

__asm(".section .first, \"ax\"\n.global reset\nreset: la sp, stack_top; call start\n"
      FUNCTION("leave") "addi sp, sp, -256; sd ra, 0(sp); sd zero, 8(sp)\n" KEPT_ONES("sd")
      "la t0, current; ld t1, 0(t0); sd sp, 0(t1); la sp, stack_top; la t2, schedule; sd zero, 0(t0); jr t2\n"
      FUNCTION("trap") "addi sp, sp, -256\n" OTHERS("sd") KEPT_ONES("sd") "csrr t0, mepc; sd t0, 0(sp); li t0, 1; sd t0, 8(sp)\n"
      "ld t1, current; beqz t1, 1f; sd sp, 0(t1)\n1: la sp, stack_top; call tick; sd zero, current, t0; j schedule\n"
      FUNCTION("schedule") "csrsi mstatus, 8\nspin: ld t1, next; beqz t1, spin\n"
      "csrci mstatus, 8; ld t1, next; sd t1, current, t0; ld sp, 0(t1)\n" KEPT_ONES("ld") "ld ra, 0(sp); ld t0, 8(sp); beqz t0, by_return\n"
      "csrw mepc, ra; li t0, 0x1880; csrw mstatus, t0\n" OTHERS("ld") "addi sp, sp, 256; mret\n"
      "by_return: addi sp, sp, 256; csrsi mstatus, 8; ret\n");
