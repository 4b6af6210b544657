// The first process of a pid namespace dies of a fault, though of no signal that is merely sent.
#include "check.h"

#include <sched.h>

int main(void) {
    if (unshare(CLONE_NEWUSER | CLONE_NEWPID) != 0) return ok();
    pid_t child = fork();
    if (child == 0) {
        kill(1, SIGSEGV);
        *(volatile char *)map_page(PROT_NONE) = 1;
    }
    CHECK(status_of(child) == 128 + SIGSEGV);
    return ok();
}
