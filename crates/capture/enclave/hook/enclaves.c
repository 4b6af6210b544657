/* Stands in for the functions that make, call and destroy enclaves. */
#include "hook.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* The start of an ELF header, which the loader leaves as it is. */
enum { SIGNATURE = 40 };

struct enclave enclaves[MOST_ENCLAVES];

/* What is known of an enclave before the runtime makes it. */
struct plan {
    struct enclave *enclave, *outer;
    char path[PATH_MAX];
    uint8_t signature[SIGNATURE];
    const void *buffer;
};

static struct enclave *add_enclave(void) {
    activate();
    for (struct enclave *it = enclaves; it < enclaves + MOST_ENCLAVES; it++) {
        if (it->number) continue;
        *it = (struct enclave){.number = (uint32_t)ADD(header->own[ENCLAVES], 1)};
        return it;
    }
    static bool has_warned;
    if (!has_warned) warn(EVENTS_MISSING, "calls are missing, as a process has more than %d enclaves at once", MOST_ENCLAVES);
    has_warned = true;
    return NULL;
}

static void remove_enclave(struct enclave *enclave) {
    release_table(enclave);
    free(enclave->touched);
    *enclave = (struct enclave){0};
}

struct enclave *enclave_at(uintptr_t address) {
    for (struct enclave *it = enclaves; it < enclaves + MOST_ENCLAVES; it++)
        if (it->number && address - it->start < it->size && it->start) return it;
    return NULL;
}

static struct enclave *known_enclave(uint64_t id) {
    for (struct enclave *it = enclaves; id && it < enclaves + MOST_ENCLAVES; it++)
        if (LOAD(it->id) == id) return it;
    return NULL;
}

/* On hardware an enclave is a mapping of the driver's. A simulated one is anonymous memory that
 * starts as its file does. Its size comes from the file, as EDMM maps only the part in use. */
static void locate(struct enclave *enclave, const struct plan *plan) {
    FILE *maps = fopen("/proc/self/maps", "re");
    int memory = open("/proc/self/mem", O_RDONLY | O_CLOEXEC);
    char *line = NULL, access[5];
    size_t capacity = 0;
    uintptr_t start, end, found = 0, found_end = 0;
    while (maps && getline(&line, &capacity, maps) > 0) {
        int name = 0;
        if (sscanf(line, "%lx-%lx %4s %*s %*s %*s %n", &start, &end, access, &name) != 3 || enclave_at(start)) continue;
        uint8_t first[SIGNATURE];
        if (strstr(line + name, "/dev/sgx") || strstr(line + name, "/dev/isgx")) {
            if (enclave->mode == HARDWARE && start != found_end) break;
            if (enclave->mode != HARDWARE) found = start;
            enclave->mode = HARDWARE;
            found_end = end;
        } else if (!found && plan && plan->signature[0] && !line[name] && (access[1] != 'w' || access[2] == 'x') &&
                   access[0] == 'r' && start != (uintptr_t)plan->buffer &&
                   pread(memory, first, SIGNATURE, (off_t)start) == SIGNATURE && !memcmp(first, plan->signature, SIGNATURE)) {
            enclave->mode = SIMULATION;
            found = start;
        }
    }
    enclave->size = enclave->size ?: found_end - (found_end ? found : 0);
    enclave->start = found;
    free(line);
    if (maps) fclose(maps);
    if (memory >= 0) close(memory);
}

static void announce(struct enclave *enclave, uint64_t id, const char *path) {
    char without_exits[CAUSE_SIZE] = "", without_paging[CAUSE_SIZE] = "";
    explain_hardware(enclave->mode, without_exits, without_paging);
    note(NOTE_ENCLAVE,
         NUMBERS(enclave->number, (uint64_t)getpid(), id, enclave->start, enclave->size, enclave->mode, epc_size()),
         path, without_exits, without_paging);
    STORE(enclave->id, id);
}

struct enclave *find_enclave(uint64_t id) {
    struct enclave *enclave = own.last && id && LOAD(own.last->id) == id ? own.last : known_enclave(id);
    /* The runtime may call into an enclave before it has told the program of it. */
    return own.last = enclave ?: own.being_made;
}

/* How many are being made. */
static unsigned creations;

static void prepare(struct plan *plan, const char *path, const void *buffer, size_t size) {
    int error = errno;
    *plan = (struct plan){.buffer = buffer, .outer = own.being_made};
    if (path && !realpath(path, plan->path)) snprintf(plan->path, sizeof plan->path, "%s", path);
    struct image image = path ? map_image(path) : (struct image){buffer, buffer ? size : 0};
    lock();
    own.being_made = plan->enclave = plan->outer ?: add_enclave();
    if (plan->enclave && !plan->outer && creations++)
        warn(PAGES_DOUBTFUL, "enclaves were made at the same time, so the pages of one may be counted as another's");
    if (plan->enclave && !plan->outer && image.size >= SIGNATURE) {
        memcpy(plan->signature, image.bytes, SIGNATURE);
        plan->enclave->size = enclave_size(image);
        note_ecalls(image, plan->enclave->number);
    }
    unlock();
    if (path) unmap_image(image);
    errno = error;
}

static uint32_t conclude(const struct plan *plan, uint32_t status, const uint64_t *id) {
    int error = errno;
    own.being_made = plan->outer;
    own.last = NULL;
    if (!plan->enclave || plan->outer) return status;
    lock();
    creations--;
    if (status == 0 && id) {
        locate(plan->enclave, plan);
        announce(plan->enclave, *id, plan->path);
        if (settings.working_set) watch_pages(plan->enclave);
    } else {
        warn(NOT_MADE, "an enclave could not be made (status %#x): %.150s", status, plan->path);
        remove_enclave(plan->enclave);
    }
    unlock();
    errno = error;
    return status;
}

#define CREATE(function, path, buffer, size, ...)                                                  \
    struct plan plan;                                                                              \
    __typeof__(&function) next = NEXT(function);                                                   \
    if (!next) return ERROR_UNEXPECTED;                                                            \
    prepare(&plan, path, buffer, size);                                                            \
    return conclude(&plan, next(__VA_ARGS__), id)

EXPORTED uint32_t sgx_create_enclave(const char *path, int debug, void *token, int *updated, uint64_t *id, void *misc) {
    CREATE(sgx_create_enclave, path, NULL, 0, path, debug, token, updated, id, misc);
}

EXPORTED uint32_t sgx_create_enclave_ex(const char *path, int debug, void *token, int *updated, uint64_t *id,
                                        void *misc, uint32_t features, const void **details) {
    CREATE(sgx_create_enclave_ex, path, NULL, 0, path, debug, token, updated, id, misc, features, details);
}

EXPORTED uint32_t sgx_create_enclave_from_buffer_ex(uint8_t *buffer, size_t size, int debug, uint64_t *id,
                                                    void *misc, uint32_t features, const void **details) {
    CREATE(sgx_create_enclave_from_buffer_ex, NULL, buffer, size, buffer, size, debug, id, misc, features, details);
}

EXPORTED uint32_t sgx_create_encrypted_enclave(const char *path, int debug, void *token, int *updated, uint64_t *id,
                                               void *misc, uint8_t *key) {
    CREATE(sgx_create_encrypted_enclave, path, NULL, 0, path, debug, token, updated, id, misc, key);
}

EXPORTED uint32_t sgx_destroy_enclave(uint64_t id) {
    __typeof__(&sgx_destroy_enclave) next = NEXT(sgx_destroy_enclave);
    lock();
    struct enclave *enclave = known_enclave(id);
    if (enclave) unwatch_pages(enclave);
    unlock();
    uint32_t status = next ? next(id) : ERROR_UNEXPECTED;
    lock();
    if (status == 0 && enclave && enclave->id == id) {
        note_evictions();
        note(NOTE_DESTROYED, NUMBERS(enclave->number), "", "", "");
        remove_enclave(enclave);
    }
    unlock();
    return status;
}

/* For a runtime other than Intel's to say where its enclave is. It asks for the working set. */
EXPORTED void ws_init(uint64_t id, void *start, size_t size) {
    int error = errno;
    lock();
    struct enclave *enclave = known_enclave(id);
    if (!enclave && (enclave = add_enclave())) {
        locate(enclave, NULL);
        bool is_hardware = enclave->mode == HARDWARE && enclave->start - (uintptr_t)start < size;
        enclave->mode = is_hardware ? HARDWARE : SIMULATION;
        enclave->start = (uintptr_t)start / PAGE * PAGE;
        enclave->size = size + (uintptr_t)start % PAGE;
        announce(enclave, id, "");
    }
    if (enclave) watch_pages(enclave);
    unlock();
    errno = error;
}

typedef uint32_t ecall_fn(uint64_t id, int index, const void *table, void *arguments);

static inline uint32_t ecall(ecall_fn *next, enum step kind, uint64_t id, int index, const void *table, void *arguments) {
    if (RARELY(!next)) return ERROR_UNEXPECTED;
    struct enclave *enclave = find_enclave(id);
    if (RARELY(!enclave || index < 0)) return next(id, index, table, arguments);
    table = swap_table(enclave, table);
    if (RARELY(enclave->mode == HARDWARE)) open_thread_rings();
    uint64_t token = log_call(kind, enclave->number, (uint32_t)index);
    uint32_t status = next(id, index, table, arguments);
    log_return(token, status);
    return status;
}

EXPORTED uint32_t sgx_ecall(uint64_t id, int index, const void *table, void *arguments) {
    return ecall(NEXT(sgx_ecall), ECALL, id, index, table, arguments);
}

EXPORTED uint32_t sgx_ecall_switchless(uint64_t id, int index, const void *table, void *arguments) {
    return ecall(NEXT(sgx_ecall_switchless), SWITCHLESS_ECALL, id, index, table, arguments);
}
