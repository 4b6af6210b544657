// The children of vfork, posix_spawn and clone share their parent's memory.
#include "check.h"
#include <sched.h>
#include <spawn.h>

static volatile int shared;

static int cloned(void *argument) { return shared = *(int *)argument; }

int main(void) {
    static char stack[1 << 16];
    char *words[] = {"sh", "-c", "exit 7", NULL};
    int value = 9;
    pid_t child = vfork();
    if (child == 0) {
        shared = 1;
        _exit(3);
    }
    CHECK(shared == 1 && status_of(child) == 3);
    CHECK(posix_spawnp(&child, "sh", NULL, NULL, words, environ) == 0 && status_of(child) == 7);
    CHECK(posix_spawn(&child, "/no/such/program", NULL, NULL, words, environ) == ENOENT);
    CHECK(status_of(clone(cloned, stack + sizeof stack, CLONE_VM, &value)) == 9 && shared == 9);
    return ok();
}
