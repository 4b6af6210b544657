// Return addresses on the stack are the original ones, through a signal handler too.
#include "check.h"
#include <execinfo.h>

static void *returns_to;
static volatile int found;

static void on_signal(int signal, siginfo_t *details, void *context) {
    (void)signal, (void)details, (void)context;
    void *frames[32];
    for (int i = backtrace(frames, 32); i-- > 0;) found += frames[i] == returns_to;
}

__attribute__((noinline)) static void inner(void) {
    returns_to = __builtin_return_address(0);
    CHECK(raise(SIGUSR1) == 0);
}

int main(void) {
    handle(SIGUSR1, on_signal, 0);
    inner();
    CHECK(found == 1 && (uintptr_t)returns_to - (uintptr_t)main < 500);
    return ok();
}
