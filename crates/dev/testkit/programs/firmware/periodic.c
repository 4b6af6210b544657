/* FreeRTOS tasks whose periods, priorities, work and use of one mutex follow from SEED. Each measures its
 * own responses by a hardware timer, from the tick that released it. At the end those are printed, and how
 * much of each stack has lost the kernel's paint. */
#include "FreeRTOS.h"
#include "board.h"
#include "semphr.h"
#include "task.h"

#ifndef PERCENT
#define PERCENT 100
#endif

/* The kernel's own time before the first reading of the timer and after the last is less than MARGIN_NS. */
enum { TASKS = 4, STACK_WORDS = 512, TICKS = 400, TICK_NS = 1000000, MARGIN_NS = 10000 };

struct task {
    unsigned period, steps, locked_steps, priority, deadline_ns, worst_ns, missed, nearly_missed, responses;
    TaskHandle_t handle;
};

volatile unsigned sink;
static struct task tasks[TASKS];
static SemaphoreHandle_t mutex;
static unsigned start_ns, ticks;

void inner_work(void) {}

void outer_work(void) {}

static unsigned draw(unsigned below) {
    static unsigned state = SEED;
    state = state * 1664525 + 1013904223;
    return (state >> 12) % below;
}

KEPT void crunch(unsigned steps) {
    for (steps = steps * PERCENT / 100; steps--;) sink++;
}

void vApplicationTickHook(void) {
    /* The kernel calls this late in a tick that releases tasks. The first releases none. */
    if (!ticks++) start_ns = now_ns() - TICK_NS;
}

void vApplicationIdleHook(void) {
    if (ticks < TICKS + 30) return;
    for (const struct task *task = tasks; task < tasks + TASKS; task++) {
        say(task->priority, ' '), say(task->deadline_ns, ' '), say(task->responses, ' ');
        say(task->missed, ' '), say(task->nearly_missed, ' '), say(task->worst_ns, ' ');
        say((STACK_WORDS - uxTaskGetStackHighWaterMark(task->handle)) * sizeof(StackType_t), '\n');
    }
    power_off();
}

/* The task is interrupted at the bottom of a frame that it hardly touches. */
KEPT void in_large_frame(unsigned steps) {
    volatile char bytes[700];
    bytes[699] = 1;
    crunch(steps);
#ifdef __ARM_FP
    static volatile float level = 1;
    level = level * level;
#endif
    sink += bytes[699];
}

KEPT void periodic(void *own) {
    struct task *task = own;
    for (TickType_t released = 0; released + task->period < TICKS;) {
        xTaskDelayUntil(&released, task->period);
        task == &tasks[1] ? in_large_frame(task->steps) : crunch(task->steps);
        if (task->locked_steps) {
            xSemaphoreTake(mutex, portMAX_DELAY);
            crunch(task->locked_steps);
            xSemaphoreGive(mutex);
        }
        crunch(1);
        unsigned took_ns = now_ns() - start_ns - released * TICK_NS;
        task->worst_ns = took_ns > task->worst_ns ? took_ns : task->worst_ns;
        task->missed += took_ns > task->deadline_ns;
        task->nearly_missed += task->deadline_ns - took_ns < MARGIN_NS;
        task->responses++;
    }
    for (;;) vTaskDelay(100000);
}

KEPT int main(void) {
    static const char *const names[TASKS] = {"alpha", "beta", "gamma", "delta"};
    mutex = xSemaphoreCreateMutex();
    for (int index = 0; index < TASKS; index++) {
        struct task *task = &tasks[index];
        /* No period is shorter than the work of all tasks together, so jobs never overlap. */
        *task = (struct task){.period = 11 + draw(12), .steps = 3000 + draw(3000), .priority = 1 + draw(3)};
        task->locked_steps = index == 3 ? 0 : 3000 + draw(4000);
        task->deadline_ns = 1000 * (1500 + draw(1500));
        xTaskCreate(periodic, names[index], STACK_WORDS, task, task->priority, &task->handle);
    }
    vTaskStartScheduler();
    return 0;
}
