// Runs `iretq`, which has to be stepped in place, while signals come.
#include "../behaviours/check.h"

static volatile int signals;

static void on_alarm(int signal, siginfo_t *details, void *context) {
    (void)signal, (void)details, (void)context;
    signals++;
}

int main(void) {
    handle(SIGALRM, on_alarm, SA_RESTART);
    alarm_every(2000);
    while (signals < 50) {
        __asm__ volatile("sub $128, %%rsp; mov %%ss, %%eax; push %%rax; push %%rsp; addq $8, (%%rsp); pushf\n"
                         "mov %%cs, %%eax; push %%rax; lea 1f(%%rip), %%rax; push %%rax; iretq\n"
                         "1: add $128, %%rsp" ::: "rax");
    }
    return ok();
}
