/* A data logger for a Cortex-M3: each tick stores a reading, and the main loop filters. */
#include <stdint.h>

#define SYSTICK ((volatile uint32_t *)0xe000e010)
#define KEPT __attribute__((noipa))

enum { LOG_SIZE = 256, ROUNDS = 3000 };

static uint8_t readings[LOG_SIZE];
static unsigned stored;
volatile uint32_t checksum, smoothed;

KEPT uint32_t crc(uint32_t sum, const uint8_t *bytes, unsigned count) {
    while (count--) {
        sum ^= *bytes++;
        for (int bit = 0; bit < 8; bit++) sum = sum >> 1 ^ (sum & 1 ? 0xedb88320 : 0);
    }
    return sum;
}

KEPT void on_tick(void) {
    uint8_t *reading = &readings[stored++ % LOG_SIZE];
    *reading = (uint8_t)(stored * 7);
    checksum = crc(checksum, reading, 1);
}

KEPT void filter(void) {
    uint32_t sum = 0;
    for (int at = 0; at < LOG_SIZE; at++) sum += readings[at];
    smoothed = sum / LOG_SIZE;
}

KEPT void done(void) {
    for (;;) __asm volatile("wfi");
}

KEPT void control(void) {
    SYSTICK[1] = 25000 - 1;
    SYSTICK[0] = 7;
    for (int round = 0; round < ROUNDS; round++) filter();
    done();
}

__attribute__((section(".vectors"), used)) void *const vectors[] = {(void *)0x20008000, control, [15] = on_tick};
