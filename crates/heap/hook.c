/* Preloaded into a recorded program, this logs its allocations to a mapping that the recorder reads.
 *
 * It takes no lock, never waits and never allocates: an entry that finds no room is dropped. After
 * its start it makes no system call but two in a forked child, as the program may forbid them. It
 * leaves operator new alone, because standing in for it would pair a plugin's own delete with
 * another's new. Instead each entry has the top of the stack, from which the recorder finds the
 * caller of any thin wrapper. src/log.rs has the same layout.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <malloc.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define EXPORTED __attribute__((visibility("default")))
#define RARELY(condition) __builtin_expect(!!(condition), 0)
#define LOAD(place) __atomic_load_n(&(place), __ATOMIC_RELAXED)
#define STORE(place, value) __atomic_store_n(&(place), value, __ATOMIC_RELEASE)

enum { CHUNKS = 2048, CHUNK_SIZE = 32 << 10, PAGE = 4096 };
enum { ALLOCATED, SAMPLED, FREED };
enum { VACANT, OPEN, FULL };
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

struct chunk {
    uint32_t pid, tid, used, unused;
    char entries[CHUNK_SIZE - 16];
};

struct log {
    uint64_t pid_namespace, logs_all, is_closed, loads, dropped, unused[3];
    uint32_t states[(CHUNK_SIZE - 64) / 4];
    struct chunk chunks[CHUNKS];
};

extern void *__libc_stack_end;
extern char __libc_single_threaded __attribute__((weak));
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

static struct log *shared;
/* In a page that any kind of fork zeroes. It is negative where the recorder cannot know the id. */
static int32_t *process_id;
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

static int32_t find_process_id(const struct log *log) {
    struct stat namespace;
    pid_t pid = getpid();
    bool is_other = stat("/proc/self/ns/pid", &namespace) == 0 && namespace.st_ino != log->pid_namespace;
    return is_other || pid == 1 ? -1 : pid;
}

/* The kernel names a thread's clock after its id, which the C library knows without asking. */
static uint32_t find_thread_id(void) {
    clockid_t clock;
    return pthread_getcpuclockid(pthread_self(), &clock) == 0 ? (uint32_t)~(clock >> 3) : 0;
}

static void open_log(void) {
    /* It is the log's inode, a colon, and its path, which may be another's once the recorder ends. */
    const char *setting = getenv("COREGLASS_HEAP_LOG"), *path = setting ? strchr(setting, ':') : NULL;
    struct stat file;
    struct rlimit limit;
    if (!path || stat(++path, &file) != 0 || file.st_ino != strtoull(setting, NULL, 10) ||
        file.st_size != sizeof(struct log) || getrlimit(RLIMIT_AS, &limit) != 0 ||
        limit.rlim_cur / 32 < sizeof(struct log))
        return;
    int descriptor = open(path, O_RDWR | O_CLOEXEC);
    if (descriptor < 0) return;
    struct log *log = mmap(NULL, sizeof *log, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    close(descriptor);
    process_id = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (log == MAP_FAILED || process_id == MAP_FAILED || madvise(process_id, PAGE, MADV_WIPEONFORK))
        return;
    madvise(log, sizeof *log, MADV_DONTDUMP);
    *process_id = find_process_id(log);
    own.is_first_thread = true;
    if (getrlimit(RLIMIT_STACK, &limit) == 0)
        first_stack_size = limit.rlim_cur < USUAL_STACK ? limit.rlim_cur : USUAL_STACK;
    __atomic_fetch_add(&log->loads, 1, __ATOMIC_RELAXED);
    STORE(shared, log);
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

static bool make_room(size_t size) {
    if (RARELY(LOAD(*process_id) == 0)) STORE(*process_id, find_process_id(shared));
    if (RARELY(own.pid != LOAD(*process_id))) {
        own.pid = LOAD(*process_id);
        own.tid = find_thread_id();
        own.chunk = NULL;
    }
    if (own.chunk && own.used + size <= sizeof own.chunk->entries) return true;
    if (own.chunk) STORE(shared->states[own.chunk - shared->chunks], FULL);
    own.chunk = NULL;
    for (size_t index = 0; index < CHUNKS && own.pid > 0; index++) {
        uint32_t vacant = VACANT;
        if (LOAD(shared->states[index]) == VACANT &&
            __atomic_compare_exchange_n(&shared->states[index], &vacant, OPEN, false,
                                        __ATOMIC_ACQUIRE, __ATOMIC_RELAXED)) {
            own.chunk = &shared->chunks[index];
            own.chunk->pid = (uint32_t)own.pid;
            STORE(own.chunk->tid, own.tid);
            own.used = 0;
            return true;
        }
    }
    __atomic_fetch_add(&shared->dropped, 1, __ATOMIC_RELAXED);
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
    uint64_t period = scramble(own.samples >> REPEAT_BITS << 32 | (uint32_t)LOAD(*process_id));
    uint16_t *known = &sampled_blocks[place >> 49], digest = (uint16_t)(scramble(place ^ period) >> 48);
    if (LOAD(*known) == digest) return true;
    STORE(*known, digest);
    return false;
}

static void append(struct entry *entry) {
    if (own.is_sampling && entry->kind != FREED && entry->size < LARGE && is_repeat(entry)) {
        /* No more than this, or a structure that grows amid the churn would have pages with no site near. */
        own.until_sample = 3 * next_gap(entry);
        return;
    }
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    entry->time_ns = (uint64_t)now.tv_sec * 1000000000u + (uint64_t)now.tv_nsec;
    if (entry->kind != FREED) {
        bool has_credit = shared->logs_all ||
                          spend(&own.spent_ns, entry->time_ns, NS_A_CREDIT, MOST_CREDIT, 0);
        if (own.is_sampling && entry->size < LARGE) entry->kind = SAMPLED;
        own.is_sampling = !has_credit;
        own.until_sample = has_credit ? 0 : next_gap(entry);
        entry->stack_size = (uint32_t)stack_to_copy(entry);
    }
    if (!make_room(sizeof *entry + entry->stack_size)) return;
    char *place = own.chunk->entries + own.used;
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
    if (LOAD(shared) && !LOAD(shared->is_closed))
        append(&entry);
    else if (environ)
        own.until_sample = 1 << 20;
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

/* It is reached by a jump, so that its frame is that of the function which the program called. */
__attribute__((noinline)) static void *malloc_and_log(size_t size) {
    return find_allocator() ? logged(next.malloc(size), size) : allocate_early(size);
}

EXPORTED void *malloc(size_t size) {
    int64_t rest = own.until_sample - (int64_t)(size % LARGE) - BLOCK_WEIGHT;
    if (RARELY(size >= LARGE || rest < 0)) return malloc_and_log(size);
    own.until_sample = rest;
    return next.malloc(size);
}

EXPORTED void *calloc(size_t count, size_t size) {
    return find_allocator() ? logged(next.calloc(count, size), count * size) : allocate_early(count * size);
}

EXPORTED void *realloc(void *old, size_t size) {
    if (RARELY(is_early(old) || !find_allocator())) {
        size_t most = old ? (size_t)(early_memory + sizeof early_memory - (char *)old) : 0;
        void *block = malloc(size);
        return block && old ? memmove(block, old, size < most ? size : most) : block;
    }
    log_end(old);
    return logged(next.realloc(old, size), size);
}

EXPORTED void *aligned_alloc(size_t alignment, size_t size) {
    return find_allocator() ? logged(next.aligned_alloc(alignment, size), size) : NULL;
}

EXPORTED void *memalign(size_t alignment, size_t size) {
    return find_allocator() ? logged(next.memalign(alignment, size), size) : NULL;
}

EXPORTED void *valloc(size_t size) { return find_allocator() ? logged(next.valloc(size), size) : NULL; }

EXPORTED int posix_memalign(void **block, size_t alignment, size_t size) {
    int error = find_allocator() ? next.posix_memalign(block, alignment, size) : ENOMEM;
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

/* Locking all memory counts the log against the user's limit, so it makes way. */
EXPORTED int mlockall(int flags) {
    int saved = errno, result = (int)syscall(SYS_mlockall, flags);
    struct log *log = LOAD(shared);
    if (result == 0 || errno != ENOMEM || !log || own.is_busy || !&__libc_single_threaded ||
        !__libc_single_threaded)
        return result;
    STORE(shared, NULL);
    __atomic_fetch_add(&log->dropped, 1, __ATOMIC_RELAXED);
    munmap(log, sizeof *log);
    errno = saved;
    return (int)syscall(SYS_mlockall, flags);
}
