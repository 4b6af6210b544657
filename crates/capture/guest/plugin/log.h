/* SPDX-License-Identifier: MIT
 *
 * The memory that the plugin shares with the recorder. src/qemu/shared.rs has the same layout, and
 * the model's steps.rs the meaning of the words. */
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define LOAD(place) __atomic_load_n(&(place), __ATOMIC_ACQUIRE)
#define STORE(place, value) __atomic_store_n(&(place), value, __ATOMIC_RELEASE)
#define RARELY(condition) __builtin_expect(!!(condition), 0)

enum { MOST_CPUS = 4096, STAGE_WORDS = 1023, RING_SIZE = 4 << 20, ID_BITS = 22, MOST_RANGES = 1 << 16 };
enum step { CPU, ACCESS, STACK, SLEPT, GAP, END, STORED = 9 };
/* IN_PAGE says which CODE_PAGE the next block is in. */
enum note { BLOCK, MAPPING, CODE_PAGE, IN_PAGE };
enum option { ONE_THREAD = 1, ACCESSES = 2, STACK_POINTER = 4, HOST_SLEEP = 8, AT_ONCE = 16 };
/* Why the plugin has stopped by itself. */
enum limit { TOO_MANY_BLOCKS = 1, TOO_MANY_CPUS };

/* A CPU's latest steps. They are shared too, so that QEMU's death loses none. */
struct stage {
    uint32_t used, words[STAGE_WORDS];
};

struct ring {
    _Alignas(64) uint64_t written;
    _Alignas(64) uint64_t read;
};

struct log {
    struct ring steps, notes;
    _Alignas(64) uint32_t options;
    uint32_t recorder, is_over, limit, forks, cpus_seen, is_loaded, kernel_ranges;
    _Alignas(4096) struct stage stages[MOST_CPUS];
    uint8_t step_bytes[RING_SIZE], note_bytes[RING_SIZE];
    /* The code whose stores are logged, in order. */
    struct {
        uint64_t start, end;
    } kernel_code[MOST_RANGES];
};

extern struct log *shared;

bool open_log(const char *path);
void lock(void);
void unlock(void);
void stop(enum limit);
void publish(unsigned cpu);
/* Call these with the lock held. */
void note(enum note, uint64_t first, uint64_t second, uint64_t third, const void *bytes, size_t size);
void note_mapping(uint64_t address, uintptr_t in_host);
void forget_mappings(void);

static inline uint32_t tagged(enum step kind, uint32_t number) { return (16u + kind) << 27 | number; }
