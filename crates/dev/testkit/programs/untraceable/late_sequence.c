// Earlier processes run the same code with an empty descriptor. Only the last fills that in, and so has a sequence.
#include "../behaviours/check.h"

#include <sys/rseq.h>

__attribute__((used, aligned(32))) static uint64_t descriptor[4];
extern char start[], end[], aborted[];
int is_aborted(void *armed, long rounds);
__asm__(".text\n"
        "is_aborted: lea descriptor(%rip), %rax; mov %rax, (%rdi)\n"
        "start: dec %rsi; jnz start\n"
        "end: movq $0, (%rdi); xor %eax, %eax; ret\n"
        ".long 0x53053053\n"
        "aborted: mov $1, %eax; ret");

static void ignore(int signal) { (void)signal; }

int main(void) {
    uint64_t unused;
    for (int child = 0; child < 4; child++) {
        pid_t pid = fork();
        if (pid == 0 && child < 3) _exit(is_aborted(&unused, 1));
        if (pid == 0) {
            descriptor[1] = (uintptr_t)start;
            descriptor[2] = (uintptr_t)end - (uintptr_t)start;
            descriptor[3] = (uintptr_t)aborted;
            signal(SIGALRM, ignore);
            alarm_every(50000);
            _exit(__rseq_size > 0 && !is_aborted((char *)__builtin_thread_pointer() + __rseq_offset + 8, 1L << 32));
        }
        CHECK(status_of(pid) == 0);
    }
    return ok();
}
