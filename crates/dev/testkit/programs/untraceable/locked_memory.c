// Locks all its memory, if it may.
#include "../behaviours/check.h"

int main(void) {
    CHECK(mlockall(MCL_CURRENT | MCL_FUTURE) == 0 || errno == ENOMEM || errno == EPERM);
    return ok();
}
