// No descriptor is added, and all may be closed.
#include "check.h"
#include <fcntl.h>

int main(void) {
    for (int descriptor = 3; descriptor < 64; descriptor++) {
        char link[64], target[64] = "";
        snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
        CHECK(readlink(link, target, sizeof target - 1) < 0 || !strstr(target, "memfd"));
        close(descriptor);
    }
    pid_t child = fork();
    CHECK(open("/dev/null", O_RDONLY) == 3);
    if (child == 0) _exit(0);
    CHECK(status_of(child) == 0);
    return ok();
}
