/* A hook's side of a pool of chunks that the recorder empties. ../src/chunks.rs has the other side.
 * Taking and giving chunks needs no lock and no system call, and is safe in a signal handler. */
#pragma once
#include <fcntl.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum { CHUNKS = 2048, CHUNK_SIZE = 32 << 10, POOL_SIZE = (1 + CHUNKS) * CHUNK_SIZE };
/* The rest of a state is the ticket, which puts chunks in order. */
enum { VACANT, CLAIMED, OPEN, FULL, STATE_BITS = 2 };

struct header {
    char magic[8];
    uint64_t pid_namespace, is_closed, dropped, tickets;
    /* Each hook has its own use for these. */
    uint64_t own[3];
    uint64_t states[CHUNKS];
};

struct chunk {
    /* The chunk is taken back when the thread or process `holder` has ended, unless that is 0. */
    uint32_t pid, stream, used, holder;
    uint8_t bytes[CHUNK_SIZE - 16];
};

/* Maps the pool that an environment variable names, or gives NULL. */
static inline struct header *open_pool(const char *variable) {
    /* It is the pool's inode, a colon, and its path, which may be another's once the recorder ends. */
    const char *setting = getenv(variable), *path = setting ? strchr(setting, ':') : NULL;
    struct stat file;
    if (!path || stat(++path, &file) || file.st_ino != strtoull(setting, NULL, 10) || file.st_size != POOL_SIZE)
        return NULL;
    int descriptor = open(path, O_RDWR | O_CLOEXEC);
    if (descriptor < 0) return NULL;
    struct header *pool = mmap(NULL, POOL_SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    close(descriptor);
    return pool == MAP_FAILED ? NULL : pool;
}

/* Whether the recorder knows this process by the ids that it knows itself by. */
static inline bool shares_ids(const struct header *pool) {
    struct stat namespace;
    return stat("/proc/self/ns/pid", &namespace) == 0 && namespace.st_ino == pool->pid_namespace;
}

static inline struct chunk *take_from_pool(struct header *pool, uint32_t pid, uint32_t stream, uint32_t holder) {
    /* Always the first vacant one, so that few pages are ever touched. */
    for (size_t index = 0; index < CHUNKS && !__atomic_load_n(&pool->is_closed, __ATOMIC_RELAXED); index++) {
        uint64_t vacant = VACANT, *state = &pool->states[index];
        if (__atomic_load_n(state, __ATOMIC_RELAXED) ||
            !__atomic_compare_exchange_n(state, &vacant, CLAIMED, false, __ATOMIC_ACQUIRE, __ATOMIC_RELAXED))
            continue;
        struct chunk *chunk = (struct chunk *)pool + 1 + index;
        chunk->pid = pid;
        chunk->stream = stream;
        chunk->used = 0;
        chunk->holder = holder;
        uint64_t ticket = __atomic_add_fetch(&pool->tickets, 1, __ATOMIC_ACQ_REL);
        __atomic_store_n(state, ticket << STATE_BITS | OPEN, __ATOMIC_RELEASE);
        return chunk;
    }
    return NULL;
}

static inline void give_to_pool(struct header *pool, const struct chunk *chunk) {
    __atomic_fetch_or(&pool->states[chunk - (struct chunk *)pool - 1], FULL, __ATOMIC_RELEASE);
}
