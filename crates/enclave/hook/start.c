/* Starts the hook at a process's first enclave, and follows the process through fork and exit. */
#include "hook.h"

#include <dlfcn.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

__thread struct thread own;

static pthread_mutex_t mutex = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
/* Where the program started, which it may have left by its first enclave. */
static char folder[PATH_MAX] = ".";
static bool has_settings;

void lock(void) { pthread_mutex_lock(&mutex); }

void unlock(void) { pthread_mutex_unlock(&mutex); }

void *find_next(void **found, const char *name, const void *caller) {
    void *next = dlsym(RTLD_NEXT, name);
    /* A plugin's runtime is outside the global scope. */
    Dl_info plugin, definition, hook;
    const char *libraries[] = {dladdr(caller, &plugin) ? plugin.dli_fname : NULL, "libsgx_urts.so.2",
                               "libsgx_urts.so", "libsgx_urts_sim.so"};
    for (size_t index = 0; !next && index < COUNT(libraries); index++) {
        /* It stays open, as the function is kept. */
        void *library = libraries[index] ? dlopen(libraries[index], RTLD_LAZY | RTLD_NOLOAD) : NULL;
        next = library ? dlsym(library, name) : NULL;
        if (next && dladdr(next, &definition) && dladdr(folder, &hook) && definition.dli_fbase == hook.dli_fbase)
            next = NULL;
    }
    STORE(*found, next);
    return next;
}

/* A child has none of its parent's enclaves, threads or rings. */
static void start_child(void) {
    mutex = (pthread_mutex_t)PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
    own = (struct thread){.losses = own.losses + 1};
    memset(enclaves, 0, sizeof enclaves);
    forget_notes();
    forget_log();
    forget_hardware();
    forget_pages();
    forget_watcher();
}

void activate(void) {
    lock();
    if (!header) {
        bool is_recorded = open_shared_log();
        if (!has_settings) {
            has_settings = true;
            if (is_recorded) start_notes();
            read_settings(folder);
            pthread_atfork(NULL, NULL, start_child);
        }
        const char *cause = is_recorded || settings.no_file ? NULL : open_file_log(folder);
        if (cause) fprintf(stderr, "coreglass: no enclave log can be made in %s: %s\n", folder, cause);
        if (!header) open_no_log();
        start_notes();
        if (is_recorded && settings.no_file)
            warn("Benchmode in .sgxperf has no effect under coreglass record");
        follow_signals();
    }
    unlock();
}

__attribute__((constructor)) static void start(void) {
    if (!getcwd(folder, sizeof folder)) strcpy(folder, ".");
}

__attribute__((destructor)) static void end(void) {
    /* It does not wait long, because a signal handler may have called exit. */
    struct timespec soon;
    clock_gettime(CLOCK_REALTIME, &soon);
    soon.tv_sec += 2;
    if (!header || pthread_mutex_timedlock(&mutex, &soon)) return;
    if (own.stream) note_own_name();
    count_pages(!has_recorder(), false);
    stop_probes();
    note(NOTE_END, NULL, 0, "", "", "");
    unlock();
}
