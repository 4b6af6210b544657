/* Notes the signals that a program with enclaves handles. It never catches one that the program does
 * not, so a crash stays what it was. */
#include "hook.h"

#include <signal.h>
#include <sys/syscall.h>

typedef void handler_fn(int, siginfo_t *, void *);

static handler_fn *handlers[NSIG];
static bool has_details[NSIG], is_following;

/* On x86-64 a handler of one argument can be given three. */
static void on_signal(int number, siginfo_t *details, void *context) {
    uint64_t pid = (uint64_t)raw_call(SYS_getpid, 0, 0, 0, 0, 0, 0), tid = (uint64_t)raw_call(SYS_gettid, 0, 0, 0, 0, 0, 0);
    if (has_details[number]) {
        bool is_fault = details->si_code > 0 && (number == SIGSEGV || number == SIGBUS || number == SIGILL || number == SIGFPE);
        note(NOTE_SIGNAL, NUMBERS(pid, tid, (uint64_t)number, (uint32_t)details->si_code, is_fault ? (uintptr_t)details->si_addr : 0), "", "", "");
    } else {
        note(NOTE_SIGNAL, NUMBERS(pid, tid, (uint64_t)number), "", "", "");
    }
    LOAD(handlers[number])(number, details, context);
}

static int set_action(int number, const struct sigaction *action, struct sigaction *old) {
    return NEXT(sigaction)(number, action, old);
}

static bool is_programs(const struct sigaction *action) {
    return action->sa_handler != SIG_DFL && action->sa_handler != SIG_IGN && action->sa_sigaction != on_signal;
}

EXPORTED int sigaction(int number, const struct sigaction *action, struct sigaction *old) {
    if (!LOAD(is_following) || number < 1 || number >= NSIG) return set_action(number, action, old);
    handler_fn *before = LOAD(handlers[number]);
    struct sigaction wrapped;
    if (action && is_programs(action)) {
        wrapped = *action;
        has_details[number] = action->sa_flags & SA_SIGINFO;
        STORE(handlers[number], action->sa_sigaction);
        wrapped.sa_sigaction = on_signal;
        action = &wrapped;
    }
    int result = set_action(number, action, old);
    if (result == 0 && old && old->sa_sigaction == on_signal) old->sa_sigaction = before;
    return result;
}

static void wrap(int number) {
    struct sigaction action;
    if (set_action(number, NULL, &action) == 0 && is_programs(&action)) sigaction(number, &action, NULL);
}

/* The C library's own forms of signal() do not come through sigaction(). */
static sighandler_t wrap_after(sighandler_t old, int number) {
    if (!LOAD(is_following) || old == SIG_ERR) return old;
    if ((uintptr_t)old == (uintptr_t)on_signal) old = (sighandler_t)(uintptr_t)LOAD(handlers[number]);
    wrap(number);
    return old;
}

EXPORTED sighandler_t signal(int number, sighandler_t handler) {
    return wrap_after(NEXT(signal)(number, handler), number);
}

EXPORTED sighandler_t __sysv_signal(int number, sighandler_t handler) {
    return wrap_after(NEXT(__sysv_signal)(number, handler), number);
}

void follow_signals(void) {
    STORE(is_following, true);
    for (int number = 1; number < NSIG; number++) wrap(number);
}

void handle_if_unused(int number, void (*handler)(int)) {
    struct sigaction action;
    if (set_action(number, NULL, &action) == 0 && action.sa_handler == SIG_DFL)
        set_action(number, &(struct sigaction){.sa_handler = handler, .sa_flags = SA_RESTART | SA_ONSTACK}, NULL);
}
