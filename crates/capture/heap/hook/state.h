/* What the hook keeps, and its log: a pool of chunks that the recorder reads by ../src/log.rs. */
#pragma once
#include <dlfcn.h>
#include <errno.h>
#include <link.h>
#include <malloc.h>
#include <pthread.h>
#include <sched.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <time.h>

#include "../../recorder/include/pool.h"

#define EXPORTED __attribute__((visibility("default")))
#define RARELY(condition) __builtin_expect(!!(condition), 0)
#define LOAD(place) __atomic_load_n(&(place), __ATOMIC_RELAXED)
#define STORE(place, value) __atomic_store_n(&(place), value, __ATOMIC_RELEASE)

enum { PAGE = 4096, USUAL_STACK = 8 << 20 };
enum { ALLOCATED, SAMPLED, FREED, KEPT, MAPPED, REMAPPED, UNMAPPED, RESERVED, OPENED, CLOSED };
/* What the header's own words are. The low half of the first is how many seccomp filters the recorder is under. */
enum { SETTINGS, LOADS, SPENT_NS };
/* Its high half. */
enum { LOGS_ALL = 1, TAKES_CENSUS = 2, LOGS_ONLY_LARGE = 4 };
/* Of a limited address space, the pool takes no more than one part in this many. */
enum { FAIR_SHARE = 32 };
/* Blocks from this size are always logged, and so is their end. */
enum { LARGE = 16 << 10 };
/* For sampling, a block counts as so many bytes more than it has. */
enum { BLOCK_WEIGHT = 64 };

struct entry {
    uint64_t time_ns, address, size, caller, stack_pointer, frame_pointer, weight;
    uint32_t kind, stack_size;
};

extern void *__libc_stack_end;
static void free_first(void *block);

static struct {
    void *(*malloc)(size_t);
    void *(*calloc)(size_t, size_t);
    void *(*realloc)(void *, size_t);
    void *(*aligned_alloc)(size_t, size_t);
    void *(*memalign)(size_t, size_t);
    void *(*valloc)(size_t);
    void *(*pvalloc)(size_t);
    int (*posix_memalign)(void **, size_t, size_t);
    void *(*mmap)(void *, size_t, int, int, int, off_t);
    void *(*mremap)(void *, size_t, size_t, int, ...);
    int (*munmap)(void *, size_t);
    int (*mprotect)(void *, size_t, int);
    void (*free)(void *);
} next = {.free = free_first};

static __thread __attribute__((tls_model("initial-exec"))) struct {
    /* It is positive only once the allocator is known. */
    int64_t until_sample;
    uint64_t samples;
    bool is_busy, is_sampling, is_first_thread;
    int32_t pid;
    uint32_t tid, used;
    struct chunk *chunk;
    /* Credit is kept as the time up to which it has been spent. */
    uint64_t spent_ns, copied_ns;
    /* How many pages under this struct's are known to be the thread's stack. */
    uintptr_t stack_pages;
    /* For a census: the thread's stack, unless it is the first. */
    uintptr_t stack_floor, stack_top;
    /* The length of the stratum that has the next sample, and what is left of it after that. */
    uint64_t stratum, rest;
    /* So many lines of the stack as the recorder last had them. */
    struct chunk *shadow;
    size_t shadowed;
} own;

static struct header *shared;
static uint32_t settings;
/* In a page that any kind of fork zeroes. */
static struct {
    /* It is not positive where the recorder cannot know it, or after a fork that we have not seen. */
    int32_t id;
    /* How many threads are using the pool. */
    uint32_t users;
} *process;
/* The recorder will know this process's children by the ids that they know themselves by. */
static bool children_share_ids;
/* How far under its end nothing but the first thread's stack can be. */
static uintptr_t first_stack_size;
/* A bit for each page, folded, in which a large or early block has ever begun. */
static uint8_t large_starts[32 << 10];
/* For what dlsym allocates before the real allocator is known. */
static _Alignas(16) char early_memory[4096];
static size_t early_used;

static uint64_t scramble(uint64_t value) { return value * 0x9e3779b97f4a7c15u; }

static uint8_t *large_start_byte(const void *block, uint8_t *bit) {
    uintptr_t page = (uintptr_t)block / PAGE;
    *bit = (uint8_t)(1u << page % 8);
    return &large_starts[page / 8 % sizeof large_starts];
}

static void *watch_for_end(void *block) {
    uint8_t bit, *byte = large_start_byte(block, &bit);
    __atomic_fetch_or(byte, bit, __ATOMIC_RELAXED);
    return block;
}

static inline bool is_watched(const void *block) {
    uint8_t bit;
    return LOAD(*large_start_byte(block, &bit)) & bit;
}

static bool is_early(const void *block) {
    return (uintptr_t)block - (uintptr_t)early_memory < sizeof early_memory;
}

static void *allocate_early(size_t size) {
    if (size >= sizeof early_memory) return NULL;
    size_t length = size / 16 * 16 + 16;
    size_t start = __atomic_fetch_add(&early_used, length, __ATOMIC_RELAXED);
    return start + length <= sizeof early_memory ? watch_for_end(early_memory + start) : NULL;
}

/* The kernel names a thread's clock after its id, which the C library knows without asking. */
static uint32_t find_thread_id(void) {
    clockid_t clock;
    return pthread_getcpuclockid(pthread_self(), &clock) == 0 ? (uint32_t)~(clock >> 3) : 0;
}

/* A process's first thread has its id. */
static void note_process(void) {
    int32_t id = (int32_t)find_thread_id();
    process->id = children_share_ids && id > 1 ? id : -1;
    process->users = 0;
    children_share_ids = process->id > 0;
}

static bool has_own_filter(const struct header *pool) {
    static char status[4096];
    int descriptor = open("/proc/self/status", O_RDONLY | O_CLOEXEC);
    if (descriptor < 0) return false;
    bool is_read = read(descriptor, status, sizeof status - 1) > 0;
    close(descriptor);
    const char *line = strstr(status, "\nSeccomp_filters:") ?: strstr(status, "\nSeccomp:");
    return is_read && line && strtoull(strchr(line, ':') + 1, NULL, 10) != (uint32_t)pool->own[SETTINGS];
}

static void *map_directly(void *place, size_t size, int protection, int flags, int descriptor, off_t offset) {
    return (void *)syscall(SYS_mmap, place, size, protection, flags, descriptor, offset);
}

static void open_log(void) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_AS, &limit) != 0 || limit.rlim_cur / FAIR_SHARE < POOL_SIZE) return;
    struct header *pool = open_pool("COREGLASS_HEAP_LOG");
    if (!pool) return;
    void *page = map_directly(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (page == MAP_FAILED) return;
    if (!has_own_filter(pool)) {
        madvise(page, PAGE, MADV_WIPEONFORK);
        madvise(pool, POOL_SIZE, MADV_DONTDUMP);
    }
    process = page;
    settings = (uint32_t)(pool->own[SETTINGS] >> 32);
    children_share_ids = shares_ids(pool);
    note_process();
    pthread_atfork(NULL, NULL, note_process);
    own.is_first_thread = true;
    if (getrlimit(RLIMIT_STACK, &limit) == 0)
        first_stack_size = limit.rlim_cur < USUAL_STACK ? limit.rlim_cur : USUAL_STACK;
    __atomic_fetch_add(&pool->own[LOADS], 1, __ATOMIC_RELAXED);
    STORE(shared, pool);
}

static uint64_t monotonic_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000000u + (uint64_t)now.tv_nsec;
}

/* Unmaps the pool for good, once no thread is using it. Gives whether it did. */
static bool make_way(void) {
    struct header *pool = own.is_busy ? NULL : __atomic_exchange_n(&shared, NULL, __ATOMIC_SEQ_CST);
    if (!pool) return false;
    __atomic_fetch_add(&pool->dropped, 1, __ATOMIC_RELAXED);
    /* A thread may be suspended in mid-entry, for a garbage collection that waits for this one. */
    for (uint64_t until_ns = monotonic_ns() + 1000000000u; __atomic_load_n(&process->users, __ATOMIC_SEQ_CST);)
        if (monotonic_ns() > until_ns) return false;
    int saved = errno;
    syscall(SYS_munmap, pool, POOL_SIZE);
    errno = saved;
    return true;
}

/* Other libraries' constructors may allocate before this one runs. Only the C library's is sure to
 * have run by then, and until it has there is no environment. */
__attribute__((constructor)) static void start(void) {
    static bool has_started;
    if (!environ || __atomic_exchange_n(&has_started, true, __ATOMIC_RELAXED)) return;
    int saved = errno;
    open_log();
    errno = saved;
}

static bool make_room(struct header *pool, size_t size) {
    if (RARELY(own.pid != LOAD(process->id))) {
        own.pid = LOAD(process->id);
        own.tid = find_thread_id();
        own.chunk = own.shadow = NULL;
        own.shadowed = 0;
    }
    if (own.chunk && own.used + size <= sizeof own.chunk->bytes) return true;
    if (own.chunk) give_to_pool(pool, own.chunk);
    own.chunk = own.pid > 0 ? take_from_pool(pool, (uint32_t)own.pid, own.tid, own.tid) : NULL;
    own.used = 0;
    return own.chunk;
}

static void drop_entry(struct header *pool) {
    __atomic_fetch_add(&pool->dropped, 1, __ATOMIC_RELAXED);
    own.until_sample = 256 << 10;
}

/* Word by word, because a sanitizer's memcpy would object to reading between variables. */
static void copy_words(void *to, uintptr_t from, size_t count) {
    for (size_t word = 0; word < count; word++) ((uint64_t *)to)[word] = ((const volatile uint64_t *)from)[word];
}

static void publish(size_t size) {
    own.used += (uint32_t)size;
    STORE(own.chunk->used, own.used);
}

