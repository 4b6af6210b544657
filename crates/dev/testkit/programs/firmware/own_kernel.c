/* A kernel of two tasks for a Cortex-M, with the habits of ThreadX and uC/OS-III: it idles by spinning
 * inside PendSV, has a pointer to each name, and keeps a state and a priority in bytes that are unaligned.
 * Each tick releases `low`, which works for about 0.1 ms. Every fourth also releases `high`, for 0.3 ms. */
#define KEPT __attribute__((noipa))
#define WORD(address) (*(volatile unsigned *)(address))

struct __attribute__((packed, aligned(4))) task {
    unsigned *saved;
    const char *label;
    unsigned char unused, waits, rank;
};

extern char stack_top[];
struct task *volatile current, *volatile all[2];
static struct task tasks[2];
static unsigned long long stacks[2][64];
static volatile unsigned ticks;

KEPT void finish(void) {
    for (;;) continue;
}

static void reschedule(void) {
    WORD(0xe000ed04) = 1u << 28;
    __asm volatile("dsb; isb" ::: "memory");
}

KEPT unsigned *choose(unsigned *saved) {
    if (current) current->saved = saved;
    current = 0;
    for (int index = 0; !current; index ^= 1) {
        __asm volatile("" ::: "memory");
        if (!all[index]->waits && (index == 0 || all[0]->waits)) current = all[index];
    }
    return current->saved;
}

__attribute__((naked)) void switch_tasks(void) {
    __asm("mrs r0, psp; stmdb r0!, {r4-r11}; bl choose; ldmia r0!, {r4-r11}; msr psp, r0; mvn lr, #2; bx lr");
}

KEPT void tick(void) {
    if (++ticks == 41) finish();
    tasks[1].waits = 0;
    if (ticks % 4 == 0) tasks[0].waits = 0;
    reschedule();
}

KEPT void work(unsigned steps) {
    for (;;) {
        current->waits = 1;
        reschedule();
        unsigned left = steps;
        __asm volatile("1: subs %0, #1; bne 1b" : "+r"(left));
    }
}

KEPT void create(int index, const char *label, unsigned rank, unsigned steps) {
    unsigned *frame = (unsigned *)&stacks[index][64] - 16;
    frame[8] = steps, frame[14] = (unsigned)work & ~1u, frame[15] = 1u << 24;
    tasks[index].saved = frame, tasks[index].label = label;
    __asm volatile("strh %1, [%0, #9]" ::"r"(&tasks[index]), "r"(rank << 8) : "memory");
    all[index] = &tasks[index];
}

KEPT void reset(void) {
    create(0, "high", 7, 4700);
    create(1, "low", 3, 1560);
    __asm volatile("msr psp, %0" ::"r"((unsigned)stack_top - 4096));
    WORD(0xe000ed20) = 0x80ff0000;
    WORD(0xe000e014) = 24999, WORD(0xe000e018) = 0, WORD(0xe000e010) = 7;
#ifdef ADOPTED
    /* As in Zephyr, the boot code moves to a task's stack and goes on as that task. */
    current = &tasks[1];
    __asm volatile("msr psp, %0; msr control, %1; isb" ::"r"(&stacks[1][64]), "r"(2));
    work(1560);
#endif
    reschedule();
}

__attribute__((section(".first"), used)) void *const vectors[] = {stack_top, reset, [14] = switch_tasks, tick};
