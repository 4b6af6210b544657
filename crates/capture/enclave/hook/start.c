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

static const char *const wrapped[] = {
    "__sysv_signal", "pthread_create", "pthread_setname_np", "sgx_create_enclave", "sgx_create_enclave_ex",
    "sgx_create_enclave_from_buffer_ex", "sgx_create_encrypted_enclave", "sgx_destroy_enclave", "sgx_ecall",
    "sgx_ecall_switchless", "sgx_thread_set_multiple_untrusted_events_ocall",
    "sgx_thread_set_untrusted_event_ocall", "sgx_thread_setwait_untrusted_events_ocall",
    "sgx_thread_wait_untrusted_event_ocall", "sigaction", "signal",
};
static void *originals[COUNT(wrapped)];

static void *look_up(const char *name, const void *caller) {
    void *next = dlsym(RTLD_NEXT, name);
    if (next || !caller) return next;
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
    return next;
}

/* All are found at once, and early. The loader's lock is not for a signal handler, nor for a thread
 * that a library's constructor waits for. */
static void look_up_all(const void *caller) {
    for (size_t index = 0; index < COUNT(wrapped); index++)
        if (!LOAD(originals[index])) STORE(originals[index], look_up(wrapped[index], caller));
    dlerror();
}

void *find_next(void **found, const char *name, const void *caller) {
    size_t index = 0;
    while (index < COUNT(wrapped) && strcmp(wrapped[index], name)) index++;
    if (index < COUNT(wrapped) && !LOAD(originals[index])) look_up_all(caller);
    void *next = index < COUNT(wrapped) ? LOAD(originals[index]) : look_up(name, caller);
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
            warn(BAD_SETTING, "Benchmode in .sgxperf has no effect under coreglass record");
        follow_signals();
    }
    unlock();
}

__attribute__((constructor)) static void start(void) {
    if (!getcwd(folder, sizeof folder)) strcpy(folder, ".");
    look_up_all(NULL);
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
