/* Logs which call each part of the heap came from, for views that name data.
 *
 * That needs neither whole stacks nor the end of small blocks. Each entry has the top of the stack, from
 * which the recorder finds the caller of any thin wrapper.
 */
#pragma once
#include "state.h"

/* The bytes of stack in every entry, and in some. */
enum { STACK_TOP = 48, STACK_COPY = 4096 };
/* A thread logs every block while it has credit, which it earns with time. Without credit it logs
 * about one for each SAMPLE_GAP of bytes. */
enum { MOST_CREDIT = 200000, NS_A_CREDIT = 50000, SAMPLE_GAP = 4096 };
/* A sampled block that repeats a logged one is left out, until the thread has sampled 1 << this. */
enum { REPEAT_BITS = 15 };
enum { MOST_COPIES = 512, NS_A_COPY = 1000000 };

/* Calls whose stack has been copied. */
static uint64_t copied_calls[1024];
/* Digests of the pages and calls of sampled blocks. */
static uint16_t sampled_blocks[1 << 15];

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

static void log_site(struct header *pool, struct entry *entry) {
    if (settings & LOGS_ONLY_LARGE && entry->kind != FREED && entry->size < LARGE) {
        own.until_sample = INT64_MAX;
        return;
    }
    if (own.is_sampling && entry->kind != FREED && entry->size < LARGE && is_repeat(entry)) {
        /* No more than this, or a structure that grows amid the churn would have pages with no site near. */
        own.until_sample = 3 * next_gap(entry);
        return;
    }
    entry->time_ns = monotonic_ns();
    if (entry->kind != FREED) {
        bool has_credit = settings & LOGS_ALL || spend(&own.spent_ns, entry->time_ns, NS_A_CREDIT, MOST_CREDIT, 0);
        if (own.is_sampling && entry->size < LARGE) entry->kind = SAMPLED;
        own.is_sampling = !has_credit;
        own.until_sample = has_credit ? 0 : next_gap(entry);
        entry->stack_size = (uint32_t)stack_to_copy(entry);
    }
    if (make_room(pool, sizeof *entry + entry->stack_size)) {
        uint8_t *place = own.chunk->bytes + own.used;
        memcpy(place, entry, sizeof *entry);
        copy_words(place + sizeof *entry, entry->stack_pointer, entry->stack_size / 8);
        publish(sizeof *entry + entry->stack_size);
    } else {
        drop_entry(pool);
    }
}
