/* Where chunks come from: a pool that the recorder empties, or the end of a file. Either is a shared
 * mapping, so a crash loses nothing. Taking and giving chunks is safe in a signal handler. */
#include "hook.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

/* The rest of a state is the ticket, which puts chunks in order. */
enum { VACANT, CLAIMED, OPEN, FULL, STATE_BITS = 2 };
enum { POOL_SIZE = (1 + CHUNKS) * CHUNK_SIZE, LOWEST_SPARE = 500 };

struct header *header;

static enum { NOWHERE, IN_POOL, IN_FILE } place;
static char path[PATH_MAX + 40];
static ino_t inode;
/* For when the program has given up the right to open the file. */
static int spare = -1;
/* It is 0 where the recorder would take it for another's. */
static uint32_t known_pid;

bool has_recorder(void) { return place == IN_POOL; }

bool open_shared_log(void) {
    /* It is the pool's inode, a colon, and its path, which may be another's once the recorder ends. */
    const char *setting = getenv("COREGLASS_ENCLAVE_LOG"), *name = setting ? strchr(setting, ':') : NULL;
    struct stat file;
    if (!name || stat(++name, &file) || file.st_ino != strtoull(setting, NULL, 10) || file.st_size != POOL_SIZE)
        return false;
    int descriptor = open(name, O_RDWR | O_CLOEXEC);
    if (descriptor < 0) return false;
    struct header *pool = mmap(NULL, POOL_SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    close(descriptor);
    if (pool == MAP_FAILED) return false;
    madvise(pool, POOL_SIZE, MADV_DONTDUMP);
    bool is_ours = stat("/proc/self/ns/pid", &file) == 0 && file.st_ino == pool->pid_namespace;
    known_pid = is_ours ? (uint32_t)getpid() : 0;
    place = IN_POOL;
    STORE(header, pool);
    return true;
}

/* Gives a mapping, or an error as the kernel does. The file is opened each time, as a program may
 * close descriptors that it does not know. */
static long extend_file(uint64_t index) {
    /* Writing them finds a full disk now, and not by SIGBUS later. */
    static char zeros[CHUNK_SIZE];
    long offset = (long)index * CHUNK_SIZE, result = -EFBIG;
    struct rlimit limit = {0};
    struct stat file = {0};
    raw_call(SYS_getrlimit, RLIMIT_FSIZE, (long)&limit, 0, 0, 0, 0);
    if (limit.rlim_cur < (rlim_t)offset + CHUNK_SIZE) return result;
    long descriptor = raw_call(SYS_open, (long)path, O_RDWR | O_CLOEXEC | O_NOFOLLOW, 0, 0, 0, 0);
    if (descriptor < 0) descriptor = raw_call(SYS_fcntl, spare, F_DUPFD_CLOEXEC, 0, 0, 0, 0);
    if (descriptor < 0) return descriptor;
    raw_call(SYS_fstat, descriptor, (long)&file, 0, 0, 0, 0);
    result = file.st_ino == inode ? raw_call(SYS_pwrite64, descriptor, (long)zeros, CHUNK_SIZE, offset, 0, 0) : -ENOENT;
    if (result == CHUNK_SIZE)
        result = raw_call(SYS_mmap, 0, CHUNK_SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, offset);
    else if (result >= 0)
        result = -ENOSPC;
    raw_call(SYS_close, descriptor, 0, 0, 0, 0, 0);
    return result;
}

/* Gives the cause if it fails. */
const char *open_file_log(const char *folder) {
    int descriptor = -1;
    for (int attempt = 0; descriptor < 0; attempt++) {
        snprintf(path, sizeof path, attempt ? "%s/out-%d-%d.enclave" : "%s/out-%d.enclave", folder, getpid(), attempt);
        descriptor = open(path, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
        if (descriptor < 0 && errno != EEXIST) return strerror(errno);
    }
    struct stat file;
    inode = fstat(descriptor, &file) ? 0 : file.st_ino;
    spare = fcntl(descriptor, F_DUPFD_CLOEXEC, LOWEST_SPARE);
    close(descriptor);
    long first = extend_file(0);
    if (first < 0) {
        unlink(path);
        return strerror((int)-first);
    }
    memcpy((void *)first, "COREGLOG", 8);
    place = IN_FILE;
    STORE(header, (struct header *)first);
    return NULL;
}

void open_no_log(void) {
    static struct header unread;
    STORE(header, &unread);
}

static struct chunk *take_from_pool(uint32_t stream) {
    /* Always the first vacant one, so that few pages are ever touched. */
    for (size_t index = 0; index < CHUNKS && !LOAD(header->is_closed); index++) {
        uint64_t vacant = VACANT, *state = &header->states[index];
        if (LOAD(*state) || !__atomic_compare_exchange_n(state, &vacant, CLAIMED, false, __ATOMIC_ACQUIRE, __ATOMIC_RELAXED))
            continue;
        struct chunk *chunk = (struct chunk *)header + 1 + index;
        chunk->pid = known_pid;
        chunk->stream = stream;
        chunk->used = 0;
        STORE(*state, ADD(header->tickets, 1) << STATE_BITS | OPEN);
        return chunk;
    }
    return NULL;
}

struct chunk *take_chunk(uint32_t stream) {
    if (place == IN_POOL) return take_from_pool(stream);
    long mapping = place == IN_FILE
                       ? extend_file(ADD(header->tickets, 1))
                       : raw_call(SYS_mmap, 0, CHUNK_SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping <= 0) return NULL;
    struct chunk *chunk = (struct chunk *)mapping;
    chunk->stream = stream;
    return chunk;
}

void give_chunk(struct chunk *chunk) {
    if (chunk && place == IN_POOL)
        __atomic_fetch_or(&header->states[chunk - (struct chunk *)header - 1], FULL, __ATOMIC_RELEASE);
    else if (chunk)
        raw_call(SYS_munmap, (long)chunk, CHUNK_SIZE, 0, 0, 0, 0);
}

void forget_log(void) {
    header = NULL;
    place = NOWHERE;
}
