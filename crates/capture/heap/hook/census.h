/* Logs blocks with their whole stacks and their ends, for a profile of the heap.
 *
 * All processes share one budget of time. While that lasts every block is logged. Beyond it, a thread's
 * bytes are cut into strata with one random point in each, and a block that has a point stands for that
 * stratum. Strata lengthen until the log keeps within the budget, and a longer block is always logged.
 *
 * The recorder does the unwinding. It keeps each thread's last stack, so only lines that differ are sent.
 */
#pragma once
#include "state.h"

enum { ALWAYS_LOGGED = 256 << 10 };
enum { LINE = 64, LINE_WORDS = LINE / 8, DEEPEST_STACK = 128 << 10 };
enum { SHADOW_LINES = sizeof((struct chunk *)0)->bytes / LINE };
/* What an entry and a line of it are taken to cost, and how much may be spent in advance. */
enum { ENTRY_NS = 40000, LINE_NS = 400, CREDIT_NS = 600000000 };
/* Strata double for each step by which the credit is overdrawn. */
enum { SHORTEST_STRATUM = 128, STEP_NS = 4000000, MOST_STEPS = 23 };
/* But a stratum need not be longer than this, or than so many blocks like the last one, as the hook then costs little beside
 * the allocator. That doubles for each so many chunks that wait for the recorder. */
enum { CHEAP_STRATUM = 8 << 10, CHEAP_BLOCKS = 8, BACKLOG = 192 };
/* An exact census waits for room in so many naps before it gives up. */
enum { NAP_NS = 1000000, MOST_NAPS = 5000 };
/* A region of the address space has a bit for each 8 bytes. */
enum { REGION_BITS = 28, REGIONS = 4096 };

/* A line of the stack, counted from its top. No entry starts with a word that has the highest bit. */
struct line {
    uint64_t marked_index, words[LINE_WORDS];
};

/* Where the logged blocks start, so that only their ends are logged. Regions are never given up. */
static struct region {
    /* From 1. */
    uintptr_t number;
    uint8_t *bits;
} regions[REGIONS];

/* The region of a block, or else the vacant place for that. NULL if there is neither. */
static inline struct region *region_of(uintptr_t block) {
    uintptr_t number = (block >> REGION_BITS) + 1;
    for (size_t probe = 0; probe < REGIONS; probe++) {
        struct region *region = &regions[(number + probe) % REGIONS];
        uintptr_t found = LOAD(region->number);
        if (found == number || !found) return region;
    }
    return NULL;
}

static inline uint8_t *byte_of(uint8_t *bits, uintptr_t block) { return &bits[block % (1u << REGION_BITS) / 64]; }

static inline uint8_t bit_of(uintptr_t block) { return (uint8_t)(1u << block / 8 % 8); }

/* The byte that has a block's bit, if that is set. */
static inline uint8_t *find_counted(uintptr_t block) {
    const struct region *region = region_of(block);
    uint8_t *bits = region ? __atomic_load_n(&region->bits, __ATOMIC_ACQUIRE) : NULL;
    return bits && LOAD(*byte_of(bits, block)) & bit_of(block) ? byte_of(bits, block) : NULL;
}

static bool count(uintptr_t block) {
    struct region *region;
    for (uintptr_t number = (block >> REGION_BITS) + 1, found = 0; found != number; found = LOAD(region->number)) {
        uintptr_t vacant = 0;
        if (!(region = region_of(block))) return false;
        if (!LOAD(region->number))
            __atomic_compare_exchange_n(&region->number, &vacant, number, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
    }
    uint8_t *bits = __atomic_load_n(&region->bits, __ATOMIC_ACQUIRE);
    if (!bits) {
        size_t size = (1u << REGION_BITS) / 64;
        uint8_t *made = map_directly(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        if (made == MAP_FAILED) return false;
        if (__atomic_compare_exchange_n(&region->bits, &bits, made, false, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE))
            bits = made;
        else
            syscall(SYS_munmap, made, size);
    }
    __atomic_fetch_or(byte_of(bits, block), bit_of(block), __ATOMIC_RELAXED);
    return true;
}

/* Gives whether the block was counted. */
static bool uncount(uintptr_t block) {
    uint8_t *byte = find_counted(block);
    if (byte) __atomic_fetch_and(byte, (uint8_t)~bit_of(block), __ATOMIC_RELAXED);
    return byte;
}

static bool await_room(struct header *pool, size_t size) {
    for (int naps = 0; !make_room(pool, size); naps++) {
        if (!(settings & LOGS_ALL) || own.pid <= 0 || LOAD(pool->is_closed)) return false;
        /* The recorder has been killed, or stopped. */
        if (naps == MOST_NAPS) STORE(pool->is_closed, 1);
        syscall(SYS_nanosleep, &(struct timespec){.tv_nsec = NAP_NS}, NULL);
    }
    return true;
}

/* Where the stack that has this pointer ends. Of a coroutine's only the present page is sure to be there. */
static uintptr_t top_of_stack(uintptr_t pointer) {
    uintptr_t top = pointer | (PAGE - 1);
    if ((uintptr_t)__libc_stack_end - pointer < first_stack_size) top = (uintptr_t)__libc_stack_end;
    if (own.stack_floor <= pointer && pointer < own.stack_top) top = own.stack_top;
    return ((top - pointer < DEEPEST_STACK ? top : pointer + DEEPEST_STACK) | (LINE - 1)) + 1;
}

/* Gives how many lines it has sent, or -1 if there was no room. */
static int send_stack(struct header *pool, struct entry *entry) {
    uintptr_t top = top_of_stack(entry->stack_pointer);
    entry->stack_size = (uint32_t)(top - entry->stack_pointer);
    if (!own.shadow) own.shadow = take_from_pool(pool, (uint32_t)own.pid, own.tid, own.tid);
    int sent = 0;
    for (size_t index = 0; index * LINE < entry->stack_size; index++) {
        const volatile uint64_t *now = (const uint64_t *)(top - (index + 1) * LINE);
        uint64_t *before = own.shadow && index < SHADOW_LINES ? (uint64_t *)(void *)own.shadow->bytes + index * LINE_WORDS : NULL;
        uint64_t difference = !before || index >= own.shadowed;
        if (!difference)
            for (size_t word = 0; word < LINE_WORDS; word++) difference |= now[word] ^ before[word];
        if (!difference) continue;
        if (!await_room(pool, sizeof(struct line))) return -1;
        struct line *line = (struct line *)(void *)(own.chunk->bytes + own.used);
        line->marked_index = (uint64_t)1 << 63 | index;
        copy_words(line->words, (uintptr_t)now, LINE_WORDS);
        if (before) copy_words(before, (uintptr_t)line->words, LINE_WORDS);
        own.shadowed += before && index == own.shadowed;
        publish(sizeof *line);
        sent++;
    }
    return sent;
}

/* Gives whether a block is to be logged, and sets what it stands for. */
static bool is_sampled(const struct header *pool, struct entry *entry) {
    int64_t overdrawn_ns = (int64_t)(LOAD(pool->own[SPENT_NS]) - entry->time_ns) - CREDIT_NS;
    uint64_t steps = (uint64_t)overdrawn_ns / STEP_NS < MOST_STEPS ? (uint64_t)overdrawn_ns / STEP_NS : MOST_STEPS;
    uint64_t stratum = settings & LOGS_ALL || overdrawn_ns < 0 ? 0 : (uint64_t)SHORTEST_STRATUM << steps;
    if (entry->size >= LARGE) {
        if (entry->size >= (stratum < own.stratum ? stratum : own.stratum) || entry->size >= ALWAYS_LOGGED) return true;
        if ((own.until_sample -= (int64_t)entry->size + BLOCK_WEIGHT) >= 0) return false;
    }
    uint64_t backlog = own.chunk && own.pid == LOAD(process->id) ? (uint64_t)(own.chunk - (const struct chunk *)pool) / BACKLOG : 0;
    uint64_t cheap = (CHEAP_STRATUM + CHEAP_BLOCKS * entry->size) << backlog;
    if (stratum > cheap) stratum = cheap;
    /* With no stratum, the block stands for itself. */
    bool is_exact = !own.stratum;
    if (is_exact) own.until_sample = -1, own.rest = 1;
    while (own.until_sample < 0) {
        uint64_t point = stratum ? (scramble(scramble(++own.samples) >> 20 ^ entry->time_ns) >> 32) % stratum : 0;
        entry->weight += own.stratum;
        own.until_sample += (int64_t)(own.rest + point);
        own.stratum = stratum, own.rest = stratum - point;
        if (!stratum && own.until_sample < 0) own.until_sample = 0;
    }
    if (is_exact) entry->weight = 0;
    return true;
}

static void log_in_census(struct header *pool, struct entry *entry) {
    entry->time_ns = monotonic_ns();
    if (entry->kind == ALLOCATED && !is_sampled(pool, entry)) return;
    bool has_stack = entry->kind == ALLOCATED || entry->kind == MAPPED || entry->kind == REMAPPED || entry->kind == OPENED;
    /* The first call also finds out about a fork, after which the shadow is the parent's. */
    int lines = !await_room(pool, sizeof *entry) ? -1 : has_stack ? send_stack(pool, entry) : 0;
    bool is_block = entry->kind == ALLOCATED || (entry->kind == KEPT && entry->address);
    if (lines < 0 || !await_room(pool, sizeof *entry) || (is_block && !count(entry->address))) {
        drop_entry(pool);
        return;
    }
    /* The recorder must not have passed its time while it waited. */
    entry->time_ns = settings & LOGS_ALL ? monotonic_ns() : entry->time_ns;
    memcpy(own.chunk->bytes + own.used, entry, sizeof *entry);
    publish(sizeof *entry);
    if (entry->kind == ALLOCATED && !(settings & LOGS_ALL)) {
        /* Threads may overwrite each other's spending, which only lets a little more be logged. */
        uint64_t spent_ns = LOAD(pool->own[SPENT_NS]), most_ns = entry->time_ns + CREDIT_NS + MOST_STEPS * STEP_NS;
        spent_ns = (spent_ns < entry->time_ns ? entry->time_ns : spent_ns) + ENTRY_NS + (uint64_t)lines * LINE_NS;
        STORE(pool->own[SPENT_NS], spent_ns < most_ns ? spent_ns : most_ns);
    }
}
