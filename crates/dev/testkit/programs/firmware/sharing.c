/* FreeRTOS tasks that share a queue, the heap and a mutex, and print what the kernel says of those at the end:
 * the queue's greatest depth, the most of the heap in use and what is in use now, and how often `urgent` found
 * the mutex held. Each round also makes a task, and deletes it while it is ready. */
#include "FreeRTOS.h"
#include "board.h"
#include "semphr.h"
#include "task.h"

enum { ROUNDS = 12 };

volatile unsigned sink;
static struct {
    unsigned unused;
    QueueHandle_t samples;
} sensor;
static SemaphoreHandle_t bus, done;
static unsigned deepest, contended;

void inner_work(void) {}

void outer_work(void) {}

void vApplicationTickHook(void) {}

void vApplicationIdleHook(void) {}

KEPT void crunch(unsigned steps) {
    while (steps--) sink++;
}

KEPT void endless(void *unused) {
    (void)unused;
    for (;;) sink++;
}

KEPT void urgent(void *unused) {
    (void)unused;
    for (unsigned round = 0; round < ROUNDS; round++) {
        vTaskDelay(3);
        contended += !uxSemaphoreGetCount(bus);
        xSemaphoreTake(bus, portMAX_DELAY);
        xSemaphoreGive(bus);
        void *buffer = pvPortMalloc(100 * (round % 5 + 1));
        for (unsigned count = 0; count <= round % 6; count++) xQueueSend(sensor.samples, &round, 0);
        if (uxQueueMessagesWaiting(sensor.samples) > deepest) deepest = uxQueueMessagesWaiting(sensor.samples);
        xQueueReset(sensor.samples);
        vPortFree(buffer);
        TaskHandle_t helper;
        xTaskCreate(endless, "helper", 128, NULL, 2, &helper);
        vTaskDelay(1);
        vTaskDelete(helper);
    }
    xSemaphoreGive(done);
    xSemaphoreTake(done, portMAX_DELAY);
    say(deepest, ' '), say(configTOTAL_HEAP_SIZE - xPortGetMinimumEverFreeHeapSize(), ' ');
    say(configTOTAL_HEAP_SIZE - xPortGetFreeHeapSize(), ' '), say(contended, '\n');
    power_off();
}

KEPT void lazy(void *unused) {
    (void)unused;
    for (;;) {
        xSemaphoreTake(bus, portMAX_DELAY);
        crunch(23000);
        xSemaphoreGive(bus);
        crunch(3000);
    }
}

KEPT int main(void) {
    sensor.samples = xQueueCreate(8, sizeof(unsigned));
    bus = xSemaphoreCreateMutex();
    done = xSemaphoreCreateBinary();
    xTaskCreate(urgent, "urgent", 256, NULL, 3, NULL);
    xTaskCreate(lazy, "lazy", 256, NULL, 1, NULL);
    vTaskStartScheduler();
    return 0;
}
