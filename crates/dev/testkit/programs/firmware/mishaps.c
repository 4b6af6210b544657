/* FreeRTOS firmware in which one thing goes wrong, which a macro chooses. It prints what it has measured of that. */
#include "FreeRTOS.h"
#include "board.h"
#include "semphr.h"
#include "task.h"

enum { STACK_WORDS = 512 };

volatile unsigned sink;
static volatile unsigned ticks, tick_ns[512];
SemaphoreHandle_t first, second;
QueueHandle_t early, late;
TaskHandle_t handles[4];
unsigned worst_ns;

void inner_work(void) {}

void outer_work(void) {}

void vApplicationTickHook(void) { tick_ns[++ticks % 512] = now_ns(); }

void vApplicationIdleHook(void) {}

KEPT void spin(unsigned us) {
    for (unsigned start = now_ns(); now_ns() - start < 1000 * us;) sink++;
}

KEPT void note(unsigned since_ns) {
    unsigned ns = now_ns() - since_ns;
    if (ns > worst_ns) worst_ns = ns;
}

#define TASK(name) KEPT void name(void *unused __attribute__((unused)))

#if configUSE_TICKLESS_IDLE
/* The holder of a mutex sleeps, with the tick off. */
TASK(high) {
    for (;;) {
        vTaskDelay(25);
        unsigned start = now_ns();
        xSemaphoreTake(first, portMAX_DELAY), xSemaphoreGive(first);
        note(start);
    }
}

TASK(low) {
    spin(6000);
    xSemaphoreTake(first, portMAX_DELAY), vTaskDelay(60), xSemaphoreGive(first);
    vTaskSuspend(NULL);
}
#elif defined SUSPENDS
/* The scheduler is off when a task is due. */
TASK(high) {
    for (TickType_t due = xTaskGetTickCount();;) xTaskDelayUntil(&due, 10), note(tick_ns[due]);
}

TASK(low) {
    vTaskDelay(28);
    vTaskSuspendAll(), spin(6000), xTaskResumeAll();
    vTaskSuspend(NULL);
}
#elif defined STARVES
TASK(low) { vTaskSuspend(NULL); }

TASK(high) {
    vTaskDelay(10);
    xTaskCreate(low, "low", 128, NULL, 1, NULL);
    for (;;) sink++;
}
#elif defined RISES
/* One wait is an inversion, and the other, after the holder has risen, is none. */
TASK(high) {
    for (;;) vTaskDelay(2), xSemaphoreTake(first, portMAX_DELAY), xSemaphoreGive(first);
}

TASK(low) {
    xSemaphoreTake(first, portMAX_DELAY), spin(5000), xSemaphoreGive(first);
    vTaskPrioritySet(NULL, 3);
    xSemaphoreTake(first, portMAX_DELAY), vTaskDelay(5), xSemaphoreGive(first);
    vTaskSuspend(NULL);
}
#elif defined DEADLOCKS
TASK(high) { xSemaphoreTake(first, portMAX_DELAY), vTaskDelay(5), xSemaphoreTake(second, portMAX_DELAY); }

TASK(low) { xSemaphoreTake(second, portMAX_DELAY), xSemaphoreTake(first, portMAX_DELAY); }
#elif defined REMAKES
TASK(high) {
    early = xQueueCreate(10, 1);
    for (int count = 0; count < 9; count++) xQueueSend(early, &count, 0);
    vQueueDelete(early), early = NULL;
    late = xQueueCreate(10, 1);
    for (int count = 0; count < 2; count++) xQueueSend(late, &count, 0);
    vTaskSuspend(NULL);
}

TASK(low) { vTaskSuspend(NULL); }
#else
/* Frames that no access through the stack pointer reaches. */
KEPT unsigned fixed(unsigned count) {
    volatile unsigned char bytes[600];
    bytes[count / 2] = 0;
    for (unsigned at = 0; at < count; at++) bytes[at] = 1;
    return bytes[count / 2];
}

KEPT unsigned variable(unsigned count) {
    volatile unsigned char bytes[count];
    volatile unsigned char *volatile lowest = bytes;
    *lowest = 1;
    return *lowest;
}

TASK(high) {
    for (;;) vTaskDelay(4), sink = fixed(600);
}

TASK(low) {
    for (;;) vTaskDelay(5), sink = variable(600);
}
#endif

TASK(end) {
#ifdef ENDLESS
    vTaskSuspend(NULL);
#endif
    vTaskDelay(100);
    say(worst_ns, ' ');
    for (int at = 0; at < 2; at++) say(4 * STACK_WORDS - (handles[at] ? 4 * uxTaskGetStackHighWaterMark(handles[at]) : 0), ' ');
    power_off();
}

KEPT int main(void) {
    now_ns();
    first = xSemaphoreCreateMutex(), second = xSemaphoreCreateMutex();
    xTaskCreate(high, "high", STACK_WORDS, NULL, 2, &handles[0]);
    xTaskCreate(low, "low", STACK_WORDS, NULL, 1, &handles[1]);
    xTaskCreate(end, "end", 256, NULL, 3, NULL);
    vTaskStartScheduler();
    return 0;
}
