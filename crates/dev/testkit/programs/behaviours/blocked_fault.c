// A jump to nowhere kills, even with its signal blocked.
#include "check.h"
#include <sys/resource.h>

int main(void) {
    pid_t child = fork();
    if (child == 0) {
        sigset_t all;
        sigfillset(&all);
        sigprocmask(SIG_SETMASK, &all, NULL);
        setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
        _exit(run(map_page(PROT_NONE)));
    }
    CHECK(status_of(child) == 128 + SIGSEGV);
    return ok();
}
