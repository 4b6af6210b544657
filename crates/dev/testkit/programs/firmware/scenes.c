/* FreeRTOS tasks whose calls are known. SCENE picks them:
 * 1. two tasks that preempt one another, one with a tail call;
 * 2. tasks that run the same functions, a periodic one above them, and nested interrupts. */
#include "FreeRTOS.h"
#include "board.h"
#include "task.h"

#ifndef ROUNDS
#define ROUNDS 2000
#endif
#ifndef LEAF_STEPS
#define LEAF_STEPS 8
#endif

volatile unsigned sink;
static unsigned running;

KEPT void finish(void) {
#ifndef ENDLESS
    power_off();
#endif
    for (;;) vTaskDelay(1);
}

KEPT void retire(void) {
    taskENTER_CRITICAL();
    unsigned left = --running;
    taskEXIT_CRITICAL();
    vTaskDelay(5);
    if (!left) finish();
    for (;;) vTaskDelay(100000);
}

KEPT unsigned a_leaf(unsigned x) {
    for (int step = 0; step < LEAF_STEPS; step++) x = x * 37 + (x >> 2);
    return x;
}

KEPT unsigned a_mid(unsigned x) { return a_leaf(x) ^ a_leaf(~x); }

KEPT unsigned b_leaf(unsigned x) {
    for (int step = 0; step < 11; step++) x = (x << 3) ^ (x >> 7) ^ 5;
    return x;
}

KEPT unsigned b_tail(unsigned x) { return b_leaf(x ^ 9); }

KEPT unsigned b_mid(unsigned x) { return b_tail(x) - 2; }

KEPT void task_a(void *unused) {
    (void)unused;
    for (unsigned round = 0; round < ROUNDS; round++) sink = a_mid(round);
    retire();
}

KEPT void task_b(void *unused) {
    (void)unused;
    for (unsigned round = 0; round < ROUNDS; round++) sink = b_mid(round);
    retire();
}

/* It lasts for several ticks, in a loop so short that tasks are often preempted at one address. */
KEPT void crunch(unsigned steps) {
    while (steps--) __asm volatile("");
}

KEPT void by_the_left(void) {
    crunch(50000);
    sink++;
}

KEPT void by_the_right(void) {
    crunch(70000);
    sink--;
}

KEPT void left(void *unused) {
    (void)unused;
    for (int round = 0; round < 10; round++) by_the_left();
    retire();
}

KEPT void right(void *unused) {
    (void)unused;
    for (int round = 0; round < 10; round++) by_the_right();
    retire();
}

KEPT void twin(void *rounds) {
    for (unsigned round = 0; round < (uintptr_t)rounds; round++) sink = a_mid(round);
    retire();
}

KEPT void deep(void) {
    volatile unsigned words[100];
    words[0] = words[99] = 1;
    sink = a_leaf(words[0]) + words[99];
}

KEPT void hold_off(void) {
    taskENTER_CRITICAL();
    crunch(1500);
    taskEXIT_CRITICAL();
    sink++;
}

KEPT void control(void *unused) {
    (void)unused;
    TickType_t woken = xTaskGetTickCount();
    for (int round = 0; round < 20; round++) {
        xTaskDelayUntil(&woken, 3);
        crunch(round == 12 ? 10000 : 1000);
        if (round == 5) hold_off();
        deep();
    }
    retire();
}

KEPT void inner_work(void) { sink += 2; }

KEPT void outer_work(void) { sink += 3; }

void vApplicationTickHook(void) {
    static unsigned ticks;
#ifdef TICK_STEPS
    crunch(TICK_STEPS);
#endif
    if (SCENE == 2 && ++ticks <= 25) nest_interrupts();
}

void vApplicationIdleHook(void) { __asm volatile("wfi"); }

static void start(TaskFunction_t function, uintptr_t argument, UBaseType_t priority) {
    running++;
    xTaskCreate(function, "", 512, (void *)argument, priority, NULL);
}

KEPT int main(void) {
    if (SCENE == 1) {
        start(task_a, 0, 1);
        start(task_b, 0, 1);
    } else {
        start(left, 0, 1);
        start(right, 0, 1);
        start(twin, 3000, 1);
        start(twin, 6000, 1);
        start(control, 0, 2);
    }
    vTaskStartScheduler();
    return 0;
}
