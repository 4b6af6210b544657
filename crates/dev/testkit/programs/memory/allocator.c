/* Uses every allocator function from several threads, while it forks and takes signals, and checks
 * what each promises. */
#include "../behaviours/check.h"
#include <malloc.h>

enum { THREADS = 3, FORKS = 40 };

static int is_done;
/* Volatile, so that the compiler knows nothing of what the calls give. */
static void *volatile kept;
static volatile size_t too_much = SIZE_MAX / 2 + 1;

static void use_each(size_t size) {
    errno = EDOM;
    unsigned char *block = calloc(size, 1);
    CHECK(block && block[0] == 0 && block[size - 1] == 0);
    memset(block, 7, size);
    unsigned char *grown = realloc(block, 3 * size);
    CHECK(grown && grown[size - 1] == 7 && malloc_usable_size(grown) >= 3 * size);
    free(grown);
    void *aligned[3] = {memalign(256, size), aligned_alloc(256, 256 * size)};
    CHECK(posix_memalign(&aligned[2], 256, size) == 0);
    for (int index = 0; index < 3; index++) {
        CHECK(aligned[index] && (uintptr_t)aligned[index] % 256 == 0);
        free(aligned[index]);
    }
    free(NULL);
    CHECK(errno == EDOM);
}

static void *churn(void *unused) {
    for (size_t size = 1; !__atomic_load_n(&is_done, __ATOMIC_RELAXED); size = size * 7 % 30011)
        use_each(size);
    return unused;
}

static void ignore(int signal) { (void)signal; }

int main(void) {
    CHECK((kept = malloc(too_much)) == NULL && errno == ENOMEM);
    CHECK((kept = calloc(too_much, 4)) == NULL);
    CHECK(sigaction(SIGALRM, &(struct sigaction){.sa_handler = ignore, .sa_flags = SA_RESTART}, NULL) == 0);
    CHECK(setitimer(ITIMER_REAL, &(struct itimerval){{0, 5000}, {0, 5000}}, NULL) == 0);
    pthread_t threads[THREADS];
    for (int index = 0; index < THREADS; index++)
        CHECK(pthread_create(&threads[index], NULL, churn, NULL) == 0);
    for (size_t round = 1; round <= FORKS; round++) {
        int status;
        pid_t child = fork();
        if (child == 0) {
            use_each(round * 999);
            _exit(0);
        }
        CHECK(waitpid(child, &status, 0) == child && status == 0);
    }
    __atomic_store_n(&is_done, 1, __ATOMIC_RELAXED);
    for (int index = 0; index < THREADS; index++)
        pthread_join(threads[index], NULL);
    puts("ok");
}
