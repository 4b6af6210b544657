// A child that is stopped and continued as it starts is not left stopped.
#include "check.h"

int main(void) {
    for (unsigned round = 0; round < 100; round++) {
        pid_t child = fork();
        if (child == 0) _exit(0);
        usleep(round * 4);
        CHECK(kill(child, SIGSTOP) == 0);
        usleep(round % 7 * 20);
        CHECK(kill(child, SIGCONT) == 0 && status_of(child) == 0);
    }
    return ok();
}
