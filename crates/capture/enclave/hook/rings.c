/* Perf events that take a sample each time, and their rings. */
#include "hook.h"

#include <errno.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

/* A full ring has less room than a notice of loss and a sample take. */
enum { MOST_PAGES = 64, SLACK = 128 };

/* Gives 0 or an error. */
int open_ring(struct ring *ring, struct perf_event_attr *attributes, pid_t pid, int cpu) {
    attributes->size = sizeof *attributes;
    attributes->sample_period = 1;
    attributes->sample_type |= PERF_SAMPLE_TIME;
    attributes->use_clockid = 1;
    attributes->clockid = CLOCK_MONOTONIC;
    int descriptor = (int)syscall(SYS_perf_event_open, attributes, pid, cpu, -1, PERF_FLAG_FD_CLOEXEC);
    if (descriptor < 0) return errno;
    for (size_t pages = MOST_PAGES; pages; pages /= 2) {
        void *page = mmap(NULL, (1 + pages) * PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
        if (page == MAP_FAILED) continue;
        *ring = (struct ring){descriptor, page, 0};
        return 0;
    }
    close(descriptor);
    return ENOMEM;
}

/* The program may have closed the descriptor, and opened something else under its number. */
static bool is_still_ours(const struct ring *ring) {
    uint64_t id;
    return raw_call(SYS_ioctl, ring->descriptor, (long)PERF_EVENT_IOC_ID, (long)&id, 0, 0, 0) == 0;
}

void close_ring(struct ring *ring) {
    if (!ring->page) return;
    if (is_still_ours(ring)) close(ring->descriptor);
    munmap(ring->page, PAGE + ring->page->data_size);
    ring->page = NULL;
}

static uint64_t word_at(const struct ring *ring, uint64_t index) {
    const uint64_t *words = (const uint64_t *)ring->page + PAGE / 8;
    return words[(ring->page->data_tail / 8 + index) % (ring->page->data_size / 8)];
}

static void pass_record(struct ring *ring) {
    STORE(ring->page->data_tail, ring->page->data_tail + (word_at(ring, 0) >> 48));
}

/* The first words of the next sample, which begin with its time. */
bool peek_sample(struct ring *ring, uint64_t words[static WORDS]) {
    for (; ring->page && ring->page->data_tail != LOAD(ring->page->data_head); pass_record(ring)) {
        if ((uint32_t)word_at(ring, 0) != PERF_RECORD_SAMPLE) continue;
        for (uint64_t index = 0; index < WORDS; index++) words[index] = word_at(ring, 1 + index);
        return true;
    }
    return false;
}

void pass_sample(struct ring *ring) {
    ring->seen++;
    pass_record(ring);
}

bool is_full(const struct ring *ring) {
    return ring->page && LOAD(ring->page->data_head) - ring->page->data_tail + SLACK > ring->page->data_size;
}

/* For a ring that was full and is empty now: how many samples found no room. */
uint64_t missed_samples(struct ring *ring) {
    uint64_t count = 0, seen = ring->seen;
    if (!is_still_ours(ring) || raw_call(SYS_read, ring->descriptor, (long)&count, sizeof count, 0, 0, 0) < 0 || count <= seen)
        return 0;
    ring->seen = count;
    return count - seen;
}
