/* Preloaded into a recorded program, this logs its allocations to a mapping that the recorder reads.
 *
 * It takes no lock, never waits and never allocates: an entry that finds no room is dropped. It makes
 * no system call after its start, and none then that the loader has not made if the program has a
 * seccomp filter. It gives up its mapping rather than let that count against a limit. It
 * leaves operator new alone, because standing in for it would pair a plugin's own delete with
 * another's new. Instead each entry has the top of the stack, from which the recorder finds the
 * caller of any thin wrapper. src/log.rs reads the entries.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <malloc.h>
#include <pthread.h>
#include <sched.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <time.h>

#include "../recorder/include/pool.h"

#define EXPORTED __attribute__((visibility("default")))
#define RARELY(condition) __builtin_expect(!!(condition), 0)
#define LOAD(place) __atomic_load_n(&(place), __ATOMIC_RELAXED)
#define STORE(place, value) __atomic_store_n(&(place), value, __ATOMIC_RELEASE)

enum { PAGE = 4096 };
enum { ALLOCATED, SAMPLED, FREED };
/* What the header's own words are. The last is how many seccomp filters the recorder is under. */
enum { LOGS_ALL, LOADS, FILTERS };
/* Of a limited address space, the pool takes no more than one part in this many. */
enum { FAIR_SHARE = 32 };
/* Blocks from this size are always logged, and so is their end. */
enum { LARGE = 16 << 10 };
/* The bytes of stack in every entry, and in some. */
enum { STACK_TOP = 48, STACK_COPY = 4096, USUAL_STACK = 8 << 20 };
/* A thread logs every block while it has credit, which it earns with time. Without credit it logs
 * about one for each SAMPLE_GAP of bytes, counting BLOCK_WEIGHT more for each block. */
enum { MOST_CREDIT = 200000, NS_A_CREDIT = 50000, SAMPLE_GAP = 4096, BLOCK_WEIGHT = 64 };
/* A sampled block that repeats a logged one is left out, until the thread has sampled 1 << this. */
enum { REPEAT_BITS = 15 };
enum { MOST_COPIES = 512, NS_A_COPY = 1000000 };

struct entry {
    uint64_t time_ns, address, size, caller, stack_pointer, frame_pointer;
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
    int (*posix_memalign)(void **, size_t, size_t);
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
} own;

static struct header *shared;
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
/* Calls whose stack has been copied. */
static uint64_t copied_calls[1024];
/* Digests of the pages and calls of sampled blocks. */
static uint16_t sampled_blocks[1 << 15];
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
    return is_read && line && strtoull(strchr(line, ':') + 1, NULL, 10) != pool->own[FILTERS];
}

static void open_log(void) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_AS, &limit) != 0 || limit.rlim_cur / FAIR_SHARE < POOL_SIZE) return;
    struct header *pool = open_pool("COREGLASS_HEAP_LOG");
    if (!pool) return;
    void *page = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (page == MAP_FAILED) return;
    if (!has_own_filter(pool)) {
        madvise(page, PAGE, MADV_WIPEONFORK);
        madvise(pool, POOL_SIZE, MADV_DONTDUMP);
    }
    process = page;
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
    munmap(pool, POOL_SIZE);
    errno = saved;
    return true;
}

#define FIND(name) STORE(next.name, (__typeof__(next.name))dlsym(RTLD_NEXT, #name))

/* False while this very thread is looking for the allocator. */
static bool find_allocator(void) {
    if (__builtin_expect(__atomic_load_n(&next.free, __ATOMIC_ACQUIRE) != free_first, 1)) return true;
    if (own.is_busy) return false;
    own.is_busy = true;
    FIND(malloc);
    FIND(calloc);
    FIND(realloc);
    FIND(aligned_alloc);
    FIND(memalign);
    FIND(valloc);
    FIND(posix_memalign);
    FIND(free);
    own.is_busy = false;
    return true;
}

static void free_first(void *block) {
    if (find_allocator()) next.free(block);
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
        own.chunk = NULL;
    }
    if (own.chunk && own.used + size <= sizeof own.chunk->bytes) return true;
    if (own.chunk) give_to_pool(pool, own.chunk);
    own.chunk = own.pid > 0 ? take_from_pool(pool, (uint32_t)own.pid, own.tid, own.tid) : NULL;
    own.used = 0;
    if (own.chunk) return true;
    __atomic_fetch_add(&pool->dropped, 1, __ATOMIC_RELAXED);
    own.until_sample = 64 * SAMPLE_GAP;
    return false;
}

/* Takes one unit of credit, unless no more than `reserve` are left. */
static bool spend(uint64_t *spent_ns, uint64_t now_ns, uint64_t price_ns, uint64_t most, uint64_t reserve) {
    /* The clock may have started only just now. */
    uint64_t limit_ns = now_ns + most * price_ns;
    if (*spent_ns < now_ns) *spent_ns = now_ns;
    if (*spent_ns + reserve * price_ns >= limit_ns) return false;
    *spent_ns += price_ns;
    return true;
}

/* Whether the page after this one is sure to be stack too. On a coroutine's it may be another's, and
 * go at any moment. A thread's own stack ends at its thread-local storage. */
static bool has_stack_above(uintptr_t stack_pointer) {
    uintptr_t page = stack_pointer / PAGE;
    if ((uintptr_t)__libc_stack_end / PAGE - page - 1 < first_stack_size / PAGE) return true;
    uintptr_t depth = (uintptr_t)&own / PAGE - page;
    if (own.is_first_thread || depth == 0 || depth > (own.stack_pages ? own.stack_pages : 1) + 1) return false;
    if (depth > own.stack_pages) own.stack_pages = depth;
    return true;
}

static size_t stack_to_copy(const struct entry *entry) {
    uint64_t call = entry->caller ^ entry->stack_pointer << 16;
    uint64_t *known = &copied_calls[scramble(call) >> 54];
    uint64_t reserve = entry->size >= LARGE ? 0u : MOST_COPIES / (LOAD(*known) == call ? 2u : 8u);
    size_t most = has_stack_above(entry->stack_pointer) ? STACK_COPY : PAGE - entry->stack_pointer % PAGE;
    if (!spend(&own.copied_ns, entry->time_ns, NS_A_COPY, MOST_COPIES, reserve))
        return most < STACK_TOP ? most : STACK_TOP;
    STORE(*known, call);
    return most;
}

/* Chance keeps the gaps out of step with the program. */
static int64_t next_gap(const struct entry *entry) {
    return (int64_t)(scramble(scramble(++own.samples) >> 20 ^ entry->address) >> 32) % (2 * SAMPLE_GAP);
}

/* Whether the recorder has lately been told of a block in this page from this call. */
static bool is_repeat(const struct entry *entry) {
    uint64_t call = scramble(entry->caller ^ entry->stack_pointer << 16) + entry->size;
    uint64_t place = scramble(call + entry->address / PAGE);
    uint64_t period = scramble(own.samples >> REPEAT_BITS << 32 | (uint32_t)LOAD(process->id));
    uint16_t *known = &sampled_blocks[place >> 49], digest = (uint16_t)(scramble(place ^ period) >> 48);
    if (LOAD(*known) == digest) return true;
    STORE(*known, digest);
    return false;
}

static void append(struct header *pool, struct entry *entry) {
    if (own.is_sampling && entry->kind != FREED && entry->size < LARGE && is_repeat(entry)) {
        /* No more than this, or a structure that grows amid the churn would have pages with no site near. */
        own.until_sample = 3 * next_gap(entry);
        return;
    }
    entry->time_ns = monotonic_ns();
    if (entry->kind != FREED) {
        bool has_credit = pool->own[LOGS_ALL] ||
                          spend(&own.spent_ns, entry->time_ns, NS_A_CREDIT, MOST_CREDIT, 0);
        if (own.is_sampling && entry->size < LARGE) entry->kind = SAMPLED;
        own.is_sampling = !has_credit;
        own.until_sample = has_credit ? 0 : next_gap(entry);
        entry->stack_size = (uint32_t)stack_to_copy(entry);
    }
    if (!make_room(pool, sizeof *entry + entry->stack_size)) return;
    uint8_t *place = own.chunk->bytes + own.used;
    memcpy(place, entry, sizeof *entry);
    /* Word by word, because a sanitizer's memcpy would object to reading between variables. */
    const volatile uint64_t *stack = (const uint64_t *)entry->stack_pointer;
    for (size_t word = 0; word < entry->stack_size / 8; word++)
        ((uint64_t *)(void *)(place + sizeof *entry))[word] = stack[word];
    own.used += (uint32_t)sizeof *entry + entry->stack_size;
    STORE(own.chunk->used, own.used);
}

__attribute__((noinline)) static void log_entry(struct entry entry) {
    /* A signal handler may allocate in the middle of this, and so may a library that it calls. */
    if (own.is_busy) return;
    own.is_busy = true;
    __atomic_signal_fence(__ATOMIC_SEQ_CST);
    int saved = errno;
    if (RARELY(!LOAD(shared))) start();
    if (entry.size >= LARGE) watch_for_end((void *)entry.address);
    bool is_logged = false;
    if (__atomic_load_n(&shared, __ATOMIC_ACQUIRE)) {
        __atomic_fetch_add(&process->users, 1, __ATOMIC_SEQ_CST);
        struct header *pool = __atomic_load_n(&shared, __ATOMIC_SEQ_CST);
        is_logged = pool && !LOAD(pool->is_closed);
        if (is_logged) append(pool, &entry);
        __atomic_fetch_sub(&process->users, 1, __ATOMIC_RELEASE);
    }
    if (!is_logged && environ) own.until_sample = 1 << 20;
    errno = saved;
    __atomic_signal_fence(__ATOMIC_SEQ_CST);
    own.is_busy = false;
}

/* Inlined, so that the frame is that of the function which the program called. */
__attribute__((always_inline)) static inline void *logged(void *block, size_t size) {
    if (block && (size >= LARGE || (own.until_sample -= (int64_t)size + BLOCK_WEIGHT) < 0))
        log_entry((struct entry){.address = (uintptr_t)block,
                                 .size = size,
                                 .caller = (uintptr_t)__builtin_return_address(0),
                                 .stack_pointer = (uintptr_t)__builtin_dwarf_cfa(),
                                 .frame_pointer = *(uintptr_t *)__builtin_frame_address(0)});
    return block;
}

static inline void log_end(const void *block) {
    if (RARELY(is_watched(block))) log_entry((struct entry){.address = (uintptr_t)block, .kind = FREED});
}

/* Another process, or a raw system call, may have lowered the limit on address space. */
static bool lacks_room(void) {
    struct rlimit limit;
    return errno == ENOMEM && LOAD(shared) && getrlimit(RLIMIT_AS, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY;
}

/* Makes a call to the allocator, and makes it again if it may have failed for the pool. */
#define TRY(call) ({ void *tried = (call); RARELY(!tried) && lacks_room() && make_way() ? (call) : tried; })

/* It is reached by a jump, so that its frame is that of the function which the program called. */
__attribute__((noinline)) static void *malloc_and_log(size_t size) {
    return find_allocator() ? logged(TRY(next.malloc(size)), size) : allocate_early(size);
}

EXPORTED void *malloc(size_t size) {
    int64_t rest = own.until_sample - (int64_t)(size % LARGE) - BLOCK_WEIGHT;
    if (RARELY(size >= LARGE || rest < 0)) return malloc_and_log(size);
    own.until_sample = rest;
    return next.malloc(size);
}

EXPORTED void *calloc(size_t count, size_t size) {
    return find_allocator() ? logged(TRY(next.calloc(count, size)), count * size) : allocate_early(count * size);
}

EXPORTED void *realloc(void *old, size_t size) {
    if (RARELY(is_early(old) || !find_allocator())) {
        size_t most = old ? (size_t)(early_memory + sizeof early_memory - (char *)old) : 0;
        void *block = malloc(size);
        return block && old ? memmove(block, old, size < most ? size : most) : block;
    }
    log_end(old);
    return logged(size ? TRY(next.realloc(old, size)) : next.realloc(old, size), size);
}

EXPORTED void *aligned_alloc(size_t alignment, size_t size) {
    return find_allocator() ? logged(TRY(next.aligned_alloc(alignment, size)), size) : NULL;
}

EXPORTED void *memalign(size_t alignment, size_t size) {
    return find_allocator() ? logged(TRY(next.memalign(alignment, size)), size) : NULL;
}

EXPORTED void *valloc(size_t size) { return find_allocator() ? logged(TRY(next.valloc(size)), size) : NULL; }

EXPORTED int posix_memalign(void **block, size_t alignment, size_t size) {
    int error = find_allocator() ? next.posix_memalign(block, alignment, size) : ENOMEM;
    if (RARELY(error == ENOMEM) && lacks_room() && make_way()) error = next.posix_memalign(block, alignment, size);
    if (error == 0) logged(*block, size);
    return error;
}

__attribute__((noinline)) static void log_and_free(void *block) {
    if (is_early(block)) return;
    log_end(block);
    next.free(block);
}

EXPORTED void free(void *block) {
    (RARELY(is_watched(block)) ? log_and_free : LOAD(next.free))(block);
}

/* Locking all memory would count the pool against the user's limit. */
EXPORTED int mlockall(int flags) {
    struct rlimit limit;
    if (flags & MCL_CURRENT && getrlimit(RLIMIT_MEMLOCK, &limit) == 0 && limit.rlim_cur / FAIR_SHARE < POOL_SIZE)
        make_way();
    return (int)syscall(SYS_mlockall, flags);
}

#ifndef __GLIBC__
typedef int __rlimit_resource_t;
#endif

/* The four functions that follow are one system call on a 64-bit machine. */
static int set_limit(pid_t pid, int resource, const void *limit, void *old) {
    int result = (int)syscall(SYS_prlimit64, pid, resource, limit, old);
    struct rlimit now;
    if (result == 0 && limit && resource == RLIMIT_AS && syscall(SYS_prlimit64, 0, resource, NULL, &now) == 0 &&
        now.rlim_cur / FAIR_SHARE < POOL_SIZE)
        make_way();
    return result;
}

EXPORTED int setrlimit(__rlimit_resource_t resource, const struct rlimit *limit) {
    return set_limit(0, (int)resource, limit, NULL);
}

EXPORTED int prlimit(pid_t pid, __rlimit_resource_t resource, const struct rlimit *limit, struct rlimit *old) {
    return set_limit(pid, (int)resource, limit, old);
}

#ifdef __GLIBC__
EXPORTED int setrlimit64(__rlimit_resource_t resource, const struct rlimit64 *limit) {
    return set_limit(0, (int)resource, limit, NULL);
}

EXPORTED int prlimit64(pid_t pid, __rlimit_resource_t resource, const struct rlimit64 *limit, struct rlimit64 *old) {
    return set_limit(pid, (int)resource, limit, old);
}
#endif

/* Children that are made after these may be in another pid namespace. */
EXPORTED int unshare(int flags) {
    int result = (int)syscall(SYS_unshare, flags);
    if (result == 0 && flags & CLONE_NEWPID) children_share_ids = false;
    return result;
}

EXPORTED int setns(int descriptor, int kinds) {
    int result = (int)syscall(SYS_setns, descriptor, kinds);
    if (result == 0 && (kinds == 0 || kinds & CLONE_NEWPID)) children_share_ids = false;
    return result;
}
