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

enum { LOWEST_SPARE = 500 };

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
    struct header *pool = open_pool("COREGLASS_ENCLAVE_LOG");
    if (!pool) return false;
    madvise(pool, POOL_SIZE, MADV_DONTDUMP);
    known_pid = shares_ids(pool) ? (uint32_t)getpid() : 0;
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

struct chunk *take_chunk(uint32_t stream) {
    if (place == IN_POOL) return take_from_pool(header, known_pid, stream, known_pid);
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
        give_to_pool(header, chunk);
    else if (chunk)
        raw_call(SYS_munmap, (long)chunk, CHUNK_SIZE, 0, 0, 0, 0);
}

void forget_log(void) {
    header = NULL;
    place = NOWHERE;
}
