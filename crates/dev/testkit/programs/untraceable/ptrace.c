// Is a debugger, of one child that asks for it and one that does not.
#include "../behaviours/check.h"
#include <sys/ptrace.h>

static void debug(int asks) {
    int status = 0, ready[2];
    char byte;
    CHECK(pipe(ready) == 0);
    pid_t child = fork();
    if (child == 0) {
        CHECK(write(ready[1], "x", 1) == 1);
        CHECK(!asks || (ptrace(PTRACE_TRACEME, 0, 0, 0) == 0 && raise(SIGSTOP) == 0));
        for (;;) pause();
    }
    CHECK(read(ready[0], &byte, 1) == 1 && (asks || ptrace(PTRACE_ATTACH, child, 0, 0) == 0));
    CHECK(waitpid(child, &status, 0) == child && WIFSTOPPED(status));
    CHECK(kill(child, SIGKILL) == 0 && status_of(child) == 128 + SIGKILL);
}

int main(void) {
    debug(1);
    debug(0);
    return ok();
}
