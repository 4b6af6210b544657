/* confined CASE: allocates under conditions that leave a hook no freedom, and prints "ok". */
#include "../behaviours/check.h"
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <malloc.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/resource.h>

#define ALLOW(call)                                                                                \
    BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_##call, 0, 1), BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)

enum { STACK = 16 * PAGE };

static void *volatile kept;

static void allocate(void) {
    for (size_t size = 1; size < 60000; size *= 3) {
        CHECK(kept = malloc(size));
        free(kept);
    }
}

static int seccomp(void) {
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        ALLOW(brk), ALLOW(getrandom), ALLOW(clock_gettime), ALLOW(write), ALLOW(exit_group),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS)};
    struct sock_fprog filter = {sizeof rules / sizeof *rules, rules};
    CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
    CHECK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) == 0);
    allocate();
    return ok();
}

static int is_done;

static void *flicker(void *page) {
    while (!__atomic_load_n(&is_done, __ATOMIC_RELAXED))
        for (int protection = PROT_NONE; protection <= PROT_READ; protection++)
            mprotect(page, PAGE, protection);
    return NULL;
}

/* The page above a coroutine's stack keeps coming and going. */
static int coroutines(void) {
    char *stack = mmap(NULL, STACK + PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    static ucontext_t outer, inner;
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, flicker, stack + STACK) == 0);
    for (volatile int round = 0; round < 300; round++) {
        getcontext(&inner);
        inner.uc_stack = (stack_t){.ss_sp = stack, .ss_size = STACK};
        inner.uc_link = &outer;
        makecontext(&inner, allocate, 0);
        swapcontext(&outer, &inner);
        usleep(1000);
    }
    __atomic_store_n(&is_done, 1, __ATOMIC_RELAXED);
    return pthread_join(thread, NULL) || ok();
}

static void *keep_allocating(void *argument) {
    for (void *volatile block;; usleep(100)) {
        block = malloc(20000);
        free(block);
    }
    return argument;
}

static void start_thread(void) {
    pthread_t thread;
    pthread_attr_t small;
    mallopt(M_ARENA_MAX, 1);
    CHECK(pthread_attr_init(&small) == 0 && pthread_attr_setstacksize(&small, 8 * STACK) == 0);
    CHECK(pthread_create(&thread, &small, keep_allocating, NULL) == 0);
}

/* `is_raw` goes round the C library's function. */
static int limited(int is_raw) {
    struct rlimit limit = {48 << 20, 48 << 20};
    start_thread();
    allocate();
    CHECK((is_raw ? syscall(SYS_prlimit64, 0, RLIMIT_AS, &limit, NULL) : setrlimit(RLIMIT_AS, &limit)) == 0);
    if (!is_raw) map_page(PROT_READ);
    CHECK(kept = malloc(16 << 20));
    return ok();
}

/* Its children may not make the calls that a hook would like to, before or after `exec`. */
static int children(char *program) {
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_getpid, 2, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_madvise, 1, 0),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS)};
    struct sock_fprog filter = {sizeof rules / sizeof *rules, rules};
    CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
    CHECK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) == 0);
    pid_t child = fork();
    allocate();
    return child == 0 ? execl(program, program, "seccomp", NULL) : status_of(child);
}

static int locked(void) {
    start_thread();
    allocate();
    CHECK(mlockall(MCL_CURRENT) == 0);
    allocate();
    return ok();
}

int main(int argc, char **argv) {
    CHECK(argc == 2);
    if (strstr(argv[1], "limited")) return limited(argv[1][0] == 'r');
    if (strcmp(argv[1], "children") == 0) return children(argv[0]);
    return strcmp(argv[1], "seccomp") == 0 ? seccomp() : strcmp(argv[1], "locked") == 0 ? locked() : coroutines();
}
