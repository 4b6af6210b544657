// A stopped process stays stopped, and its parent is told.
#include "check.h"

int main(void) {
    volatile long *progress = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    int status = 0;
    pid_t child = fork();
    while (child == 0) ++*progress;
    for (int round = 0; round < 3; round++) {
        for (long before = *progress; *progress == before;) usleep(1000);
        CHECK(kill(child, SIGSTOP) == 0 && waitpid(child, &status, WUNTRACED) == child);
        CHECK(WIFSTOPPED(status) && WSTOPSIG(status) == SIGSTOP);
        long stopped_at = *progress;
        usleep(20000);
        CHECK(*progress == stopped_at && kill(child, SIGCONT) == 0);
    }
    CHECK(kill(child, SIGKILL) == 0 && status_of(child) == 128 + SIGKILL);
    return ok();
}
