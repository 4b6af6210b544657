/* Preloaded into a recorded program, this logs its allocations to a mapping that the recorder reads.
 *
 * It takes no lock, and waits only where the user has asked for an exact census: otherwise an entry that
 * finds no room is dropped. It makes no system call that the loader has not made if the program has a
 * seccomp filter. It gives up its mapping rather than let that count against a limit. It
 * leaves operator new alone, because standing in for it would pair a plugin's own delete with
 * another's new.
 */
#define _GNU_SOURCE
#include "census.h"
#include "limits.h"
#include "sites.h"

#define FIND(name) STORE(next.name, (__typeof__(next.name))dlsym(RTLD_NEXT, #name))

/* The code of the allocator, whose own mappings hold the blocks that are logged. */
static uintptr_t allocator_start, allocator_size;

static int note_allocator(struct dl_phdr_info *file, size_t size, void *unused) {
    (void)size, (void)unused;
    for (const ElfW(Phdr) *segment = file->dlpi_phdr; segment < file->dlpi_phdr + file->dlpi_phnum; segment++) {
        uintptr_t start = file->dlpi_addr + segment->p_vaddr;
        if (segment->p_type == PT_LOAD && (uintptr_t)next.malloc - start < segment->p_memsz)
            allocator_start = start, allocator_size = segment->p_memsz;
    }
    return 0;
}

/* False while this very thread is looking for the allocator. */
static bool find_allocator(void) {
    if (__builtin_expect(__atomic_load_n(&next.free, __ATOMIC_ACQUIRE) != free_first, 1)) return true;
    if (own.is_busy) return false;
    own.is_busy = true;
    FIND(malloc);
    FIND(calloc);
    FIND(realloc);
    FIND(aligned_alloc);
    FIND(memalign);
    FIND(valloc);
    FIND(pvalloc);
    FIND(posix_memalign);
    FIND(mmap);
    FIND(mremap);
    FIND(munmap);
    FIND(mprotect);
    dl_iterate_phdr(note_allocator, NULL);
    FIND(free);
    own.is_busy = false;
    return true;
}

static void free_first(void *block) {
    if (find_allocator()) next.free(block);
}

__attribute__((noinline)) static void log_entry(struct entry entry) {
    /* A signal handler may allocate in the middle of this, and so may a library that it calls. */
    if (own.is_busy) return;
    own.is_busy = true;
    __atomic_signal_fence(__ATOMIC_SEQ_CST);
    int saved = errno;
    if (RARELY(!LOAD(shared))) start();
    if (entry.size >= LARGE && !(settings & TAKES_CENSUS)) watch_for_end((void *)entry.address);
    bool is_logged = false;
    if (__atomic_load_n(&shared, __ATOMIC_ACQUIRE)) {
        __atomic_fetch_add(&process->users, 1, __ATOMIC_SEQ_CST);
        struct header *pool = __atomic_load_n(&shared, __ATOMIC_SEQ_CST);
        is_logged = pool && !LOAD(pool->is_closed);
        if (is_logged) (settings & TAKES_CENSUS ? log_in_census : log_site)(pool, &entry);
        __atomic_fetch_sub(&process->users, 1, __ATOMIC_RELEASE);
    }
    if (!is_logged && environ) own.until_sample = 1 << 20;
    errno = saved;
    __atomic_signal_fence(__ATOMIC_SEQ_CST);
    own.is_busy = false;
}

/* This and the next are inlined, so that the frame is that of the function which the program called. */
__attribute__((always_inline)) static inline void log_call(uint32_t kind, const void *block, size_t size) {
    log_entry((struct entry){.kind = kind,
                             .address = (uintptr_t)block,
                             .size = size,
                             .caller = (uintptr_t)__builtin_return_address(0),
                             .stack_pointer = (uintptr_t)__builtin_dwarf_cfa(),
                             .frame_pointer = *(uintptr_t *)__builtin_frame_address(0)});
}

__attribute__((always_inline)) static inline void *logged(void *block, size_t size) {
    if (block && (size >= LARGE || (own.until_sample -= (int64_t)size + BLOCK_WEIGHT) < 0))
        log_call(ALLOCATED, block, size);
    return block;
}

/* Gives whether it did. */
static inline bool log_end(const void *block) {
    bool is_logged = settings & TAKES_CENSUS ? uncount((uintptr_t)block) : is_watched(block);
    if (RARELY(is_logged)) log_entry((struct entry){.address = (uintptr_t)block, .kind = FREED});
    return is_logged;
}

/* Another process, or a raw system call, may have lowered the limit on address space. */
static bool lacks_room(void) {
    struct rlimit limit;
    return errno == ENOMEM && LOAD(shared) && getrlimit(RLIMIT_AS, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY;
}

/* Makes a call to the allocator, and makes it again if it may have failed for the pool. */
#define TRY(call) ({ void *tried = (call); RARELY(!tried) && lacks_room() && make_way() ? (call) : tried; })

/* It is reached by a jump, so that its frame is that of the function which the program called. */
__attribute__((noinline)) static void *malloc_and_log(size_t size) {
    return find_allocator() ? logged(TRY(next.malloc(size)), size) : allocate_early(size);
}

EXPORTED void *malloc(size_t size) {
    int64_t rest = own.until_sample - (int64_t)(size % LARGE) - BLOCK_WEIGHT;
    if (RARELY(size >= LARGE || rest < 0)) return malloc_and_log(size);
    own.until_sample = rest;
    return next.malloc(size);
}

EXPORTED void *calloc(size_t count, size_t size) {
    return find_allocator() ? logged(TRY(next.calloc(count, size)), count * size) : allocate_early(count * size);
}

EXPORTED void *realloc(void *old, size_t size) {
    if (RARELY(is_early(old) || !find_allocator())) {
        size_t most = old ? (size_t)(early_memory + sizeof early_memory - (char *)old) : 0;
        void *block = malloc(size);
        return block && old ? memmove(block, old, size < most ? size : most) : block;
    }
    bool has_ended = log_end(old);
    void *block = size ? TRY(next.realloc(old, size)) : next.realloc(old, size);
    if (RARELY(!block && size && has_ended && settings & TAKES_CENSUS))
        log_entry((struct entry){.address = (uintptr_t)old, .kind = KEPT});
    return logged(block, size);
}

EXPORTED void *aligned_alloc(size_t alignment, size_t size) {
    return find_allocator() ? logged(TRY(next.aligned_alloc(alignment, size)), size) : NULL;
}

EXPORTED void *memalign(size_t alignment, size_t size) {
    return find_allocator() ? logged(TRY(next.memalign(alignment, size)), size) : NULL;
}

EXPORTED void *valloc(size_t size) { return find_allocator() ? logged(TRY(next.valloc(size)), size) : NULL; }

EXPORTED void *pvalloc(size_t size) { return find_allocator() && next.pvalloc ? logged(TRY(next.pvalloc(size)), size) : NULL; }

EXPORTED int posix_memalign(void **block, size_t alignment, size_t size) {
    int error = find_allocator() ? next.posix_memalign(block, alignment, size) : ENOMEM;
    if (RARELY(error == ENOMEM) && lacks_room() && make_way()) error = next.posix_memalign(block, alignment, size);
    if (error == 0) logged(*block, size);
    return error;
}

__attribute__((noinline)) static void log_and_free(void *block) {
    if (is_early(block)) return;
    log_end(block);
    next.free(block);
}

EXPORTED void free(void *block) {
    bool is_known = is_watched(block) || (settings & TAKES_CENSUS && find_counted((uintptr_t)block));
    (RARELY(is_known) ? log_and_free : LOAD(next.free))(block);
}

static void log_unmapping(const void *start, size_t size) {
    if (settings & TAKES_CENSUS) log_entry((struct entry){.address = (uintptr_t)start, .size = size, .kind = UNMAPPED});
}

/* A sanitizer or an allocator may map memory before the loader can look anything up, so these go without until then. */
EXPORTED void *mmap(void *place, size_t size, int protection, int flags, int descriptor, off_t offset) {
    void *start = (LOAD(next.mmap) ?: map_directly)(place, size, protection, flags, descriptor, offset);
    if (start == MAP_FAILED || !(settings & TAKES_CENSUS)) return start;
    if (flags & MAP_FIXED) log_unmapping(start, size);
    bool is_allocators = (uintptr_t)__builtin_return_address(0) - allocator_start < allocator_size;
    if (flags & MAP_ANONYMOUS && find_allocator() && !is_allocators) log_call(protection == PROT_NONE ? RESERVED : MAPPED, start, size);
    return start;
}

#ifdef __GLIBC__
EXPORTED __attribute__((alias("mmap"))) void *mmap64(void *, size_t, int, int, int, off_t) __THROW;
#endif

EXPORTED int munmap(void *start, size_t size) {
    log_unmapping(start, size);
    int result = LOAD(next.munmap) ? next.munmap(start, size) : (int)syscall(SYS_munmap, start, size);
    if (result && settings & TAKES_CENSUS) log_entry((struct entry){.kind = KEPT});
    return result;
}

/* Addresses that were only reserved count once they can be used. */
EXPORTED int mprotect(void *start, size_t size, int protection) {
    int result = LOAD(next.mprotect) ? next.mprotect(start, size, protection) : (int)syscall(SYS_mprotect, start, size, protection);
    if (!result && settings & TAKES_CENSUS) log_call(protection == PROT_NONE ? CLOSED : OPENED, start, size);
    return result;
}

EXPORTED void *mremap(void *old, size_t old_size, size_t size, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    void *place = flags & ~MREMAP_MAYMOVE ? va_arg(rest, void *) : NULL;
    va_end(rest);
    log_unmapping(old, old_size);
    void *start = LOAD(next.mremap) ? next.mremap(old, old_size, size, flags, place)
                                    : (void *)syscall(SYS_mremap, old, old_size, size, flags, place);
    enum { DOES_NOT_UNMAP = 4 };
    if (settings & TAKES_CENSUS && (start == MAP_FAILED || flags & DOES_NOT_UNMAP)) log_entry((struct entry){.kind = KEPT});
    if (settings & TAKES_CENSUS && start != MAP_FAILED) log_call(REMAPPED, start, size);
    return start;
}

/* What new threads are to run. It is not on the heap, as to free it would give a thread an arena that it may never need. */
static struct birth {
    void *(*routine)(void *), *argument;
    size_t stack_size;
    bool is_taken;
} births[1024];

static struct birth *take_birth(void) {
    for (struct birth *birth = births; birth < births + sizeof births / sizeof *births; birth++)
        if (!LOAD(birth->is_taken) && !__atomic_exchange_n(&birth->is_taken, true, __ATOMIC_ACQUIRE)) return birth;
    return NULL;
}

/* It ends in a jump, and so leaves no frame. The C library keeps its own state at the top of a thread's stack. */
static void *begin_thread(void *given) {
    enum { STARTING_FRAMES = 512 };
    struct birth birth = *(struct birth *)given;
    __atomic_store_n(&((struct birth *)given)->is_taken, false, __ATOMIC_RELEASE);
    uintptr_t highest = (uintptr_t)pthread_self() > (uintptr_t)&own ? (uintptr_t)pthread_self() : (uintptr_t)&own;
    own.stack_floor = highest + PAGE - birth.stack_size;
    own.stack_top = (uintptr_t)__builtin_dwarf_cfa() + STARTING_FRAMES;
    if (own.stack_top > highest) own.stack_top = highest;
    return birth.routine(birth.argument);
}

/* A census must know how far a thread's stack can be read. */
EXPORTED int pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*routine)(void *), void *argument) {
    static __typeof__(pthread_create) *create;
    if (!LOAD(create)) STORE(create, (__typeof__(create))dlsym(RTLD_NEXT, "pthread_create"));
    struct birth *birth = settings & TAKES_CENSUS ? take_birth() : NULL;
    if (!birth) return create(thread, attributes, routine, argument);
    pthread_attr_t usual;
    pthread_attr_init(&usual);
    *birth = (struct birth){routine, argument, 0, true};
    pthread_attr_getstacksize(attributes ?: &usual, &birth->stack_size);
    pthread_attr_destroy(&usual);
    int error = create(thread, attributes, begin_thread, birth);
    if (error) __atomic_store_n(&birth->is_taken, false, __ATOMIC_RELEASE);
    return error;
}

