// Limits its address space, and then uses most of it.
#include "../behaviours/check.h"
#include <sys/resource.h>

int main(void) {
    CHECK(prlimit(getpid(), RLIMIT_AS, &(struct rlimit){64 << 20, 64 << 20}, NULL) == 0);
    CHECK(mmap(NULL, 50 << 20, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != MAP_FAILED);
    return ok();
}
