// A busy threaded program that takes signals and checks its own results, until its input ends.
// A line of input makes one thread handle a slow request. It prints "ready", and at the end "ok".
#include "behaviours/check.h"
#include "behaviours/mixer.h"

#include <link.h>
#include <sys/epoll.h>

static uint64_t expected;
static volatile int done, strangers;
static volatile long signals;

static struct {
    uintptr_t start, size;
} code[16];

static int note_code(struct dl_phdr_info *module, size_t size, void *count) {
    for (size_t i = 0; i < module->dlpi_phnum && size > 0; i++) {
        if (module->dlpi_phdr[i].p_type != PT_LOAD || !(module->dlpi_phdr[i].p_flags & PF_X)) continue;
        code[*(int *)count].start = module->dlpi_addr + module->dlpi_phdr[i].p_vaddr;
        code[(*(int *)count)++].size = module->dlpi_phdr[i].p_memsz;
    }
    return 0;
}

static void on_signal(int signal, siginfo_t *details, void *context) {
    (void)signal, (void)details;
    int known = 0;
    for (int i = 0; i < 16; i++) known |= (uintptr_t)REGISTER(context, RIP) - code[i].start < code[i].size;
    strangers += !known;
    signals++;
}

__attribute__((noipa)) static void slow_path(void) { usleep(450000); }

__attribute__((noipa)) static void request(int slow) {
    if (slow) slow_path();
    CHECK(mix(2000) == expected);
}

static void *serve(void *argument) {
    while (!done) request(0);
    return argument;
}

static void *brief(void *argument) {
    request(0);
    return argument;
}

static void *churn(void *argument) {
    for (pthread_t thread; !done; usleep(2000)) {
        CHECK(pthread_create(&thread, NULL, brief, NULL) == 0 && pthread_join(thread, NULL) == 0);
    }
    return argument;
}

int main(void) {
    pthread_t threads[3];
    sigset_t alarms;
    struct epoll_event event = {.events = EPOLLIN};
    int waiter = epoll_create1(0);
    char byte;
    dl_iterate_phdr(note_code, &(int){0});
    expected = mix(2000);
    handle(SIGALRM, on_signal, SA_RESTART);
    for (int i = 0; i < 3; i++) CHECK(pthread_create(&threads[i], NULL, i ? serve : churn, NULL) == 0);
    sigemptyset(&alarms);
    sigaddset(&alarms, SIGALRM);
    pthread_sigmask(SIG_BLOCK, &alarms, NULL);
    alarm_every(1000);
    CHECK(epoll_ctl(waiter, EPOLL_CTL_ADD, 0, &event) == 0 && write(1, "ready\n", 6) == 6);
    // epoll_wait is one of the calls that the kernel does not repeat by itself.
    for (;; request(1)) {
        int ready = epoll_wait(waiter, &event, 1, -1);
#ifdef GETS_STOPPED
        // SIGSTOP and SIGCONT end it with no tracer at all.
        while (ready < 0 && errno == EINTR) ready = epoll_wait(waiter, &event, 1, -1);
#endif
        CHECK(ready == 1);
        if (read(0, &byte, 1) != 1) break;
    }
    done = 1;
    for (int i = 0; i < 3; i++) pthread_join(threads[i], NULL);
    CHECK(signals > 0 && strangers == 0);
    return ok();
}
