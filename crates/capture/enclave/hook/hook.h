/* Preloaded into a program that uses Intel's SGX SDK, the hook logs what crosses its enclaves'
 * boundaries. Until the program makes an enclave it only passes calls on.
 *
 * Each thread appends steps to a stream of its own, without a lock. What is rare goes to one stream
 * of notes for the process. ../src/log has the same layout, and the model's crossing.rs the steps.
 */
#pragma once
#define _GNU_SOURCE
#include <linux/perf_event.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>
#include <time.h>

#include "../../recorder/include/pool.h"

#define EXPORTED __attribute__((visibility("default")))
#define RARELY(condition) __builtin_expect(!!(condition), 0)
#define LOAD(place) __atomic_load_n(&(place), __ATOMIC_ACQUIRE)
#define STORE(place, value) __atomic_store_n(&(place), value, __ATOMIC_RELEASE)
#define ADD(place, value) __atomic_add_fetch(&(place), value, __ATOMIC_ACQ_REL)
#define COUNT(array) (sizeof(array) / sizeof *(array))
/* The next definition of a function that the hook stands in for. */
#define NEXT(name)                                                                                 \
    ({                                                                                             \
        static void *found;                                                                        \
        (__typeof__(&name))(LOAD(found) ?: find_next(&found, #name, __builtin_return_address(0))); \
    })
#define NUMBERS(...) (const uint64_t[]){__VA_ARGS__}, sizeof((uint64_t[]){__VA_ARGS__}) / 8

enum { PAGE = 4096, MOST_ENCLAVES = 1024, CAUSE_SIZE = 200 };
enum { ERROR_UNEXPECTED = 1 };

enum step {
    RETURN, ECALL, OCALL, SWITCHLESS_ECALL, SELECT, CPU, BREAK, EXIT, EXITS, PAGE_IN, PAGE_INS,
    WAIT, WAKE, WOKEN
};

enum note {
    NOTE_PROCESS = 1, NOTE_ENCLAVE, NOTE_DESTROYED, NOTE_ECALL, NOTE_OCALL, NOTE_ALLOW, NOTE_THREAD,
    NOTE_NAME, NOTE_THREAD_END, NOTE_SIGNAL, NOTE_EVICTION, NOTE_PAGES, NOTE_WARNING, NOTE_END
};

enum mode { UNKNOWN, SIMULATION, HARDWARE };

/* What the header's own words count. */
enum { STREAMS, ENCLAVES, RESETS };

struct ring {
    int descriptor;
    struct perf_event_mmap_page *page;
    /* The samples that have been taken out of it, or are known to be missing. */
    uint64_t seen;
};

struct thread {
    struct chunk *chunk;
    uint32_t stream, used, enclave;
    /* A call's end is logged only if nothing has been lost since its start. */
    uint32_t losses, until_retry;
    int cpu;
    uint64_t time_ns;
    bool is_busy, has_gap, has_rings;
    struct ring exits, page_ins;
    struct enclave *last, *being_made;
    pid_t creator;
    void *(*start)(void *);
};

struct enclave {
    /* It is 0 while the slot is free. */
    uint32_t number;
    uint64_t id;
    uintptr_t start, size;
    enum mode mode;
    struct table *table;
    /* On hardware, a bit for each page that has faulted. */
    uint8_t *touched;
    bool is_watched;
};

struct settings {
    bool count_exits, trace_exits, trace_paging, no_file, working_set;
};

extern __thread __attribute__((tls_model("initial-exec"))) struct thread own;
extern struct header *header;
extern struct settings settings;
extern struct enclave enclaves[MOST_ENCLAVES];

static inline uint64_t now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (uint64_t)time.tv_sec * 1000000000 + (uint64_t)time.tv_nsec;
}

static inline uint8_t *put_number(uint8_t *out, uint64_t number) {
    for (; number >= 0x80; number >>= 7) *out++ = (uint8_t)(number | 0x80);
    *out++ = (uint8_t)number;
    return out;
}

/* It leaves errno alone. A signal handler that interrupts a simulated enclave has the enclave's
 * thread-local storage, so nothing that it calls may touch any. */
static inline long raw_call(long number, long a, long b, long c, long d, long e, long f) {
    register long r10 __asm__("r10") = d, r8 __asm__("r8") = e, r9 __asm__("r9") = f;
    __asm__ volatile("syscall" : "+a"(number) : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9)
                     : "rcx", "r11", "memory");
    return number;
}

/* start.c */
void *find_next(void **found, const char *name, const void *caller);
void activate(void);
/* For enclaves, tables and rings. Signal handlers never take it. */
void lock(void);
void unlock(void);

/* store.c */
bool open_shared_log(void);
const char *open_file_log(const char *folder);
void open_no_log(void);
bool has_recorder(void);
struct chunk *take_chunk(uint32_t stream);
void give_chunk(struct chunk *chunk);
void forget_log(void);

/* notes.c */
void note(enum note kind, const uint64_t *numbers, size_t count, const char *a, const char *b, const char *c);
/* What a warning is about. Logs hold these numbers. */
enum warning { EVENTS_MISSING = 1, PAGES_DOUBTFUL, NOT_MADE, BAD_SETTING };
void warn(enum warning kind, const char *format, ...) __attribute__((format(printf, 2, 3)));
void start_notes(void);
void forget_notes(void);

/* steps.c */
uint64_t log_call(enum step kind, uint32_t enclave, uint32_t index);
void log_return(uint64_t token, uint32_t status);
uint64_t log_step(enum step kind, uint64_t value, uint64_t since_ns);
void put_step(enum step kind, uint64_t value, uint64_t time_ns);

/* settings.c */
void read_settings(const char *folder);

/* enclaves.c */
struct enclave *find_enclave(uint64_t id);
struct enclave *enclave_at(uintptr_t address);

/* ocalls.c */
const void *swap_table(struct enclave *enclave, const void *table);
void release_table(struct enclave *enclave);

/* image.c */
struct image {
    const uint8_t *bytes;
    size_t size;
};
struct image map_image(const char *path);
void unmap_image(struct image image);
uint64_t enclave_size(struct image image);
void note_ecalls(struct image image, uint32_t enclave);
typedef void named_fn(void *context, size_t index, const char *name, const char *file, uintptr_t base);
void name_addresses(const uintptr_t *addresses, size_t count, named_fn *named, void *context);

/* threads.c */
void introduce_thread(void);
void note_own_name(void);

/* signals.c */
void follow_signals(void);
void handle_if_unused(int number, void (*handler)(int));

/* rings.c */
enum { WORDS = 5 };
int open_ring(struct ring *ring, struct perf_event_attr *attributes, pid_t pid, int cpu);
void close_ring(struct ring *ring);
bool peek_sample(struct ring *ring, uint64_t words[static WORDS]);
void pass_sample(struct ring *ring);
bool is_full(const struct ring *ring);
uint64_t missed_samples(struct ring *ring);

/* hardware.c */
uint64_t epc_size(void);
void explain_hardware(enum mode mode, char *without_exits, char *without_paging);
void open_thread_rings(void);
void log_thread_rings(void);
void close_thread_rings(void);
void note_evictions(void);
void stop_probes(void);
void forget_hardware(void);

/* pages.c */
void watch_pages(struct enclave *enclave);
void unwatch_pages(struct enclave *enclave);
void follow_faults(void);
void read_faults(void);
void count_pages(bool prints, bool resets);
void forget_pages(void);

/* watcher.c */
void start_watcher(void);
void listen_for_resets(void);
void forget_watcher(void);
