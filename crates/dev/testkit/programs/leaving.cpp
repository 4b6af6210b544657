// Functions that are left in other ways than by their return. Each does one unit of work, which is a million
// instructions or so, and its caller then does two more.
#include <csetjmp>
#include <sys/wait.h>
#include <ucontext.h>
#include <unistd.h>

#define KEPT __attribute__((noipa))

static volatile long sink;
static std::jmp_buf place;
static ucontext_t scheduler, coroutine, peer;
static char stacks[2][1 << 16];

extern "C" {
KEPT void work(long units) {
    for (long turn = 0; turn < 200000 * units; turn++) sink = sink + 1;
}

KEPT void throws() { work(1), throw 1; }

KEPT void jumps() { work(1), std::longjmp(place, 1); }

// It works before and after it has been away.
KEPT void yields() { work(1), swapcontext(&coroutine, &scheduler), work(1), sink = 0; }

// The same, but it is away on a lower stack.
KEPT void passes_on() { work(1), swapcontext(&coroutine, &peer), work(1), sink = 0; }

KEPT void passes_back() { work(5), swapcontext(&peer, &coroutine); }

// The child works too.
KEPT void forks() {
    work(1);
    if (fork() == 0) work(1), _exit(0);
    wait(nullptr);
}

KEPT void ends_in_call() { sink = 0, work(1); }
}

KEPT void overloaded(int) { work(1), sink = 0; }

KEPT void overloaded(double) { work(2), sink = 0; }

template <typename Number> KEPT Number generic(Number number) { return work(1), number; }

static void prepare(ucontext_t *context, char *stack, void (*function)()) {
    getcontext(context);
    context->uc_stack = {stack, 0, sizeof stacks[0]};
    context->uc_link = &scheduler;
    makecontext(context, function, 0);
}

int main() {
    try {
        throws();
        sink = 1;
    } catch (int) {
    }
    work(2);
    if (setjmp(place) == 0) jumps(), sink = 1;
    work(2);
    prepare(&coroutine, stacks[1], passes_on), prepare(&peer, stacks[0], passes_back);
    swapcontext(&scheduler, &coroutine);
    prepare(&coroutine, stacks[0], yields);
    for (int round = 0; round < 2; round++) swapcontext(&scheduler, &coroutine), work(2);
    forks();
    work(2);
    ends_in_call();
    overloaded(1), overloaded(1.0), generic(1), generic(1.0);
}
