/* The hook's own thread, which only the working set and paging need. It empties rings, counts pages
 * now and then, so that a crash leaves a count, and answers requests to print and reset. */
#include "hook.h"

#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { TICK_NS = 10000000, COUNT_INTERVAL_NS = 500000000, COUNTING_TAKES_ONE_PART_IN = 50 };

static bool is_running, wants_print, wants_reset;

static void on_request(int number) { STORE(*(number == SIGUSR1 ? &wants_reset : &wants_print), true); }

void listen_for_resets(void) {
    handle_if_unused(SIGUSR1, on_request);
    handle_if_unused(SIGUSR2, on_request);
}

/* A program may end by its last thread's exit, which this one must not hold up. */
static bool is_alone(void) {
    struct stat tasks;
    char state[512] = "";
    int descriptor = open("/proc/self/stat", O_RDONLY | O_CLOEXEC);
    bool is_read = descriptor >= 0 && read(descriptor, state, sizeof state - 1) > 0;
    if (descriptor >= 0) close(descriptor);
    const char *name_end = is_read ? strrchr(state, ')') : NULL;
    /* The folder has two links more than there are threads, and the first stays as a zombie. */
    return name_end && name_end[2] == 'Z' && stat("/proc/self/task", &tasks) == 0 && tasks.st_nlink <= 4;
}

static void *watch(void *resets_before) {
    pthread_setname_np(pthread_self(), "coreglass");
    uint32_t resets_seen = (uint32_t)(uintptr_t)resets_before;
    for (uint64_t due_ns = now_ns() + TICK_NS; !LOAD(header->is_closed);) {
        nanosleep(&(struct timespec){.tv_nsec = TICK_NS}, NULL);
        uint32_t resets = (uint32_t)LOAD(header->own[RESETS]);
        bool by_signal = __atomic_exchange_n(&wants_reset, false, __ATOMIC_RELAXED);
        bool prints = __atomic_exchange_n(&wants_print, false, __ATOMIC_RELAXED) || (by_signal && !has_recorder());
        bool is_reset = by_signal || resets != resets_seen;
        uint64_t start_ns = now_ns();
        bool counts = prints || is_reset || start_ns >= due_ns;
        resets_seen = resets;
        lock();
        read_faults();
        note_evictions();
        if (counts) count_pages(prints, is_reset);
        unlock();
        if (!counts) continue;
        uint64_t pause_ns = (now_ns() - start_ns) * COUNTING_TAKES_ONE_PART_IN;
        due_ns = start_ns + (pause_ns > COUNT_INTERVAL_NS ? pause_ns : COUNT_INTERVAL_NS);
        if (is_alone()) break;
    }
    return NULL;
}

void start_watcher(void) {
    if (is_running) return;
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, &before);
    pthread_t thread;
    int error = pthread_create(&thread, NULL, watch, (void *)(uintptr_t)LOAD(header->own[RESETS]));
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    is_running = !error;
    if (error)
        warn(PAGES_DOUBTFUL, "pages are counted only at the end, as no thread can be started (%s)", strerror(error));
    else
        pthread_detach(thread);
}

void forget_watcher(void) { is_running = false; }
