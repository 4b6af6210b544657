// Runs an instruction that cannot be translated, as often as its argument says.
#include "../behaviours/check.h"

__attribute__((noipa)) static void far_return(void) {
    __asm__ volatile("sub $128, %%rsp; mov %%cs, %%eax; push %%rax; lea 1f(%%rip), %%rax; push %%rax\n"
                     "lretq; 1: add $128, %%rsp" ::: "rax");
}

int main(int count, char **words) {
    for (long rounds = count > 1 ? atol(words[1]) : 3000000; rounds > 0; rounds--) far_return();
    return ok();
}
