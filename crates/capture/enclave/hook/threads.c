/* Says who each thread is, once it crosses a boundary. */
#include "hook.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <unistd.h>

struct birth {
    void *(*start)(void *), *argument;
    pid_t creator;
};

/* The latest start function, as a pool's threads all have the same. */
static struct {
    uintptr_t address, base;
    char name[256], file[1024];
} origin;
static pthread_key_t ending;

static void note_name(pid_t tid, const char *name) {
    note(NOTE_NAME, NUMBERS((uint64_t)getpid(), (uint64_t)tid), name, "", "");
}

void note_own_name(void) {
    char name[16] = "";
    prctl(PR_GET_NAME, name);
    note_name(gettid(), name);
}

static void end_thread(void *unused) {
    (void)unused;
    if (!own.stream) return;
    note_own_name();
    note(NOTE_THREAD_END, NUMBERS(own.stream), "", "", "");
    close_thread_rings();
    struct chunk *chunk = own.chunk;
    own.chunk = NULL;
    give_chunk(chunk);
}

static void make_key(void) { pthread_key_create(&ending, end_thread); }

static void keep_origin(void *context, size_t index, const char *name, const char *file, uintptr_t base) {
    (void)context, (void)index;
    snprintf(origin.name, sizeof origin.name, "%s", name);
    snprintf(origin.file, sizeof origin.file, "%s", file);
    origin.base = base;
}

void introduce_thread(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, make_key);
    pthread_setspecific(ending, &own);
    own.stream = (uint32_t)ADD(header->own[STREAMS], 1);
    uintptr_t start = (uintptr_t)own.start;
    lock();
    if (start && start != origin.address) name_addresses(&start, 1, keep_origin, NULL);
    origin.address = start ?: origin.address;
    note(NOTE_THREAD,
         NUMBERS(own.stream, (uint64_t)getpid(), (uint64_t)gettid(), pthread_self(), (uint64_t)own.creator, start,
                 start ? start - origin.base : 0),
         start ? origin.name : "", start ? origin.file : "", "");
    unlock();
    note_own_name();
}

static void *start_thread(void *pointer) {
    struct birth birth = *(struct birth *)pointer;
    free(pointer);
    own.start = birth.start;
    own.creator = birth.creator;
    /* Another runtime's threads enter the enclave unseen. */
    if (LOAD(header)) follow_faults();
    return birth.start(birth.argument);
}

EXPORTED int pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*start)(void *), void *argument) {
    __typeof__(&pthread_create) next = NEXT(pthread_create);
    struct birth *birth = malloc(sizeof *birth);
    if (!birth) return next(thread, attributes, start, argument);
    *birth = (struct birth){start, argument, gettid()};
    int error = next(thread, attributes, start_thread, birth);
    if (error) free(birth);
    return error;
}

EXPORTED int pthread_setname_np(pthread_t thread, const char *name) {
    int error = NEXT(pthread_setname_np)(thread, name);
    /* The kernel names a thread's clock after its id. */
    clockid_t clock;
    if (!error && LOAD(header) && pthread_getcpuclockid(thread, &clock) == 0) note_name(~(clock >> 3), name);
    return error;
}
