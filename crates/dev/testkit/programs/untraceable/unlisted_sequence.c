// Counts in a restartable sequence that no section lists. With an argument, the descriptor's address
// is in no instruction either.
#include "../behaviours/check.h"

#include <sched.h>
#include <sys/rseq.h>

enum { THREADS = 4, ROUNDS = 20000 };

static long counter;
static int is_hidden;

#define COUNT_ONCE(name, arm)                                                                      \
    __attribute__((noipa)) static int name(void *area) {                                           \
        __asm__ goto(".pushsection .data; .balign 32; 3: .long 0, 0; .quad 1f, 2f - 1f, 4f; 6: .quad 3b; .popsection;" \
                     arm "; mov %%rax, 8(%0); 1: mov (%1), %%rax; .rept 20; pause; .endr; inc %%rax;"  \
                     "mov %%rax, (%1); 2: jmp 5f; .long 0x53053053; 4: jmp %l[aborted]; 5:"        \
                     : : "r"(area), "r"(&counter) : "rax", "memory" : aborted);                    \
        return 1;                                                                                  \
    aborted:                                                                                       \
        return 0;                                                                                  \
    }

COUNT_ONCE(count_openly, "lea 3b(%%rip), %%rax")
COUNT_ONCE(count_covertly, "mov 6b(%%rip), %%rax")

static void *count_up(void *argument) {
    void *area = (char *)__builtin_thread_pointer() + __rseq_offset;
    for (int done = 0; done < ROUNDS;) done += (is_hidden ? count_covertly : count_openly)(area);
    return argument;
}

int main(int count, char **words) {
    pthread_t threads[THREADS];
    cpu_set_t one;
    is_hidden = count > 1 && words[1];
    CPU_ZERO(&one);
    CPU_SET((size_t)sched_getcpu(), &one);
    CHECK(sched_setaffinity(0, sizeof one, &one) == 0);
    for (int i = 0; i < THREADS; i++) CHECK(pthread_create(&threads[i], NULL, count_up, NULL) == 0);
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
    CHECK(counter == THREADS * ROUNDS || __rseq_size == 0);
    return ok();
}
