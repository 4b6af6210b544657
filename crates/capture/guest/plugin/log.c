/* SPDX-License-Identifier: MIT
 *
 * Hands steps and notes to the recorder. When it falls behind the guest waits, so nothing is lost. */
#define _GNU_SOURCE
#include "log.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { PATIENCE_US = 200 };

struct log *shared;
static pthread_mutex_t mutex = PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP;

void lock(void) { pthread_mutex_lock(&mutex); }

void unlock(void) { pthread_mutex_unlock(&mutex); }

/* A child would write over its parent's steps, so it gets a log that nobody reads. */
static void leave_in_child(void) {
    __atomic_fetch_add(&shared->forks, 1, __ATOMIC_RELAXED);
    mmap(shared, sizeof *shared, PROT_READ | PROT_WRITE, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    shared->is_over = true;
    unlock();
}

bool open_log(const char *path) {
    int descriptor = open(path, O_RDWR | O_CLOEXEC);
    if (descriptor < 0) return false;
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    close(descriptor);
    return shared != MAP_FAILED && pthread_atfork(lock, unlock, leave_in_child) == 0;
}

void stop(enum limit limit) {
    if (!LOAD(shared->is_over)) STORE(shared->limit, limit);
    STORE(shared->is_over, true);
}

static bool make_room(const struct ring *ring, size_t size) {
    int error = errno;
    while (ring->written + size - LOAD(ring->read) > RING_SIZE && !LOAD(shared->is_over)) {
        if (kill((pid_t)shared->recorder, 0) && errno == ESRCH) STORE(shared->is_over, true);
        usleep(PATIENCE_US);
    }
    errno = error;
    return !LOAD(shared->is_over);
}

static uint64_t copy(uint8_t *ring, uint64_t at, const void *bytes, size_t size) {
    size_t start = at % RING_SIZE, first = size < RING_SIZE - start ? size : RING_SIZE - start;
    memcpy(ring + start, bytes, first);
    memcpy(ring, (const uint8_t *)bytes + first, size - first);
    return at + size;
}

void publish(unsigned cpu) {
    struct stage *stage = &shared->stages[cpu];
    uint32_t header = tagged(CPU, cpu);
    size_t size = stage->used * sizeof header;
    if (!size) return;
    lock();
    uint64_t at = shared->steps.written;
    if (make_room(&shared->steps, sizeof header + size))
        at = copy(shared->step_bytes, copy(shared->step_bytes, at, &header, sizeof header), stage->words, size);
    STORE(stage->used, 0);
    STORE(shared->steps.written, at);
    unlock();
}

void note(enum note kind, uint64_t first, uint64_t second, uint64_t third, const void *bytes, size_t size) {
    uint64_t header[] = {kind, first, second, third, size};
    if (!make_room(&shared->notes, sizeof header + size)) return;
    uint64_t at = copy(shared->note_bytes, shared->notes.written, header, sizeof header);
    STORE(shared->notes.written, copy(shared->note_bytes, at, bytes, size));
}
