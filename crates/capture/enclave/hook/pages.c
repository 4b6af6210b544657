/* An enclave's working set: the pages touched since it was made, or since the last reset.
 *
 * Simulated, it is ordinary memory, whose accessed bits MADV_COLD clears and smaps counts. On hardware
 * neither works, but the driver maps a page only when it is first touched, so page faults tell. No
 * protection changes, so no mapping is split and the program gets no signal.
 */
#include "hook.h"

#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum bound { EXACT, AT_LEAST, AT_MOST };
enum { MOST_THREADS = 1024 };

static struct ring faults[MOST_THREADS];
static bool wants_faults, lacks_faults;
static uint64_t resets_done;
static pthread_key_t ending;
static __thread __attribute__((tls_model("initial-exec"))) bool has_tried;

struct count {
    uint64_t touched, resident;
    enum bound bound;
};

void read_faults(void) {
    struct enclave *last = NULL;
    for (struct ring *ring = faults; wants_faults && ring < faults + MOST_THREADS; ring++) {
        for (uint64_t words[WORDS]; peek_sample(ring, words); pass_sample(ring)) {
            if (!last || words[1] - last->start >= last->size) last = enclave_at(words[1]);
            uint64_t page = last ? (words[1] - last->start) / PAGE : 0;
            if (last && last->touched) last->touched[page / 8] |= (uint8_t)(1u << page % 8);
        }
    }
}

static void unfollow_faults(void *ring) {
    lock();
    read_faults();
    close_ring(ring);
    unlock();
}

void follow_faults(void) {
    if (!LOAD(wants_faults) || has_tried) return;
    has_tried = true;
    lock();
    struct perf_event_attr attributes = {.type = PERF_TYPE_SOFTWARE, .config = PERF_COUNT_SW_PAGE_FAULTS,
                                         .sample_type = PERF_SAMPLE_ADDR, .exclude_kernel = 1, .exclude_hv = 1};
    struct ring *ring = faults;
    while (ring < faults + MOST_THREADS && ring->page) ring++;
    int error = ring < faults + MOST_THREADS ? open_ring(ring, &attributes, 0, -1) : EMFILE;
    if (error && !lacks_faults) warn(PAGES_DOUBTFUL, "the working set lacks a thread, whose page faults cannot be followed (%s)", strerror(error));
    lacks_faults |= error != 0;
    if (!error) pthread_setspecific(ending, ring);
    unlock();
}

/* With `clears`, it clears each piece instead, as the whole range may have holes. */
static struct count walk_mappings(const struct enclave *enclave, bool clears) {
    struct count count = {0};
    FILE *file = fopen(clears ? "/proc/self/maps" : "/proc/self/smaps", "re");
    char *line = NULL;
    size_t capacity = 0;
    uintptr_t start, end, limit = enclave->start + enclave->size;
    uint64_t kib;
    bool is_inside = false;
    if (!file) count.bound = AT_LEAST;
    while (file && getline(&line, &capacity, file) > 0) {
        if ((*line < 'A' || *line > 'Z') && sscanf(line, "%lx-%lx", &start, &end) == 2) {
            is_inside = start < limit && end > enclave->start;
            /* A neighbour that the kernel has joined to it is counted with it. */
            if (is_inside && (start < enclave->start || end > limit + PAGE - 1)) count.bound = AT_MOST;
            if (is_inside && clears && madvise((void *)start, end - start, MADV_COLD))
                warn(PAGES_DOUBTFUL, "the working set reads high, as accessed bits cannot be cleared (%s)", strerror(errno));
        } else if (is_inside && sscanf(line, "Referenced: %lu", &kib) == 1) {
            count.touched += kib * 1024 / PAGE;
        } else if (is_inside && sscanf(line, "Rss: %lu", &kib) == 1) {
            count.resident += kib * 1024 / PAGE;
        } else if (is_inside && sscanf(line, "AnonHugePages: %lu", &kib) == 1 && kib) {
            count.bound = AT_MOST;
        }
    }
    free(line);
    if (file) fclose(file);
    return count;
}

static size_t bitmap_size(const struct enclave *enclave) { return enclave->size / PAGE / 8 + 1; }

static struct count count_one(const struct enclave *enclave) {
    /* A page that the enclave touched while it was being made does not fault again. */
    struct count count = {.bound = AT_LEAST};
    for (size_t index = 0; enclave->touched && index < bitmap_size(enclave); index++)
        count.touched += (uint64_t)__builtin_popcount(enclave->touched[index]);
    return enclave->touched ? count : walk_mappings(enclave, false);
}

static void report(const struct enclave *enclave, struct count count, bool prints, bool is_reset) {
    note(NOTE_PAGES, NUMBERS(enclave->number, count.touched, count.resident, count.bound, resets_done, is_reset), "", "", "");
    if (prints)
        fprintf(stderr, "coreglass: enclave %u has touched %s%lu pages (%.1f MiB)\n", enclave->number,
                (const char *[]){"", "at least ", "at most "}[count.bound], count.touched, (double)count.touched / 256);
}

static void clear(const struct enclave *enclave) {
    if (enclave->touched)
        memset(enclave->touched, 0, bitmap_size(enclave));
    else
        walk_mappings(enclave, true);
}

void count_pages(bool prints, bool resets) {
    read_faults();
    for (const struct enclave *it = enclaves; it < enclaves + MOST_ENCLAVES; it++) {
        if (!it->is_watched) continue;
        struct count count = count_one(it);
        /* Before anything is said, as the program may go on at that word. */
        if (resets) clear(it);
        report(it, count, prints, resets);
    }
    resets_done += resets;
}

void watch_pages(struct enclave *enclave) {
    if (enclave->is_watched) return;
    if (!enclave->start || !enclave->size || (enclave->mode == HARDWARE && !(enclave->touched = calloc(bitmap_size(enclave), 1)))) {
        warn(PAGES_DOUBTFUL, "an enclave's working set is missing, as it was not found in memory");
        return;
    }
    if (enclave->touched && !wants_faults && pthread_key_create(&ending, unfollow_faults) == 0) STORE(wants_faults, true);
    follow_faults();
    clear(enclave);
    enclave->is_watched = true;
    start_watcher();
    listen_for_resets();
}

void unwatch_pages(struct enclave *enclave) {
    if (!enclave->is_watched) return;
    read_faults();
    report(enclave, count_one(enclave), !has_recorder(), false);
    enclave->is_watched = false;
}

void forget_pages(void) {
    memset(faults, 0, sizeof faults);
    wants_faults = has_tried = false;
}
