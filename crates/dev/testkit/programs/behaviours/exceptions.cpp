// An exception runs destructors on its way, and can be thrown again.
#include "check.h"

#include <stdexcept>

static int destroyed;

struct Guard {
    ~Guard() { destroyed++; }
};

extern "C" __attribute__((noipa)) void thrower(int value) { throw std::range_error(value ? "odd" : "even"); }

extern "C" __attribute__((noipa)) void guarded(int value) {
    Guard guard;
    thrower(value);
}

extern "C" __attribute__((noipa)) void rethrower(int value) {
    try {
        guarded(value);
    } catch (...) {
        throw;
    }
}

extern "C" __attribute__((noipa)) void afterwards(int value) { CHECK(value == destroyed); }

int main() {
    for (int i = 1; i <= 20; i++) {
        try {
            rethrower(i % 2);
        } catch (const std::range_error &error) {
            afterwards(error.what()[0] == (i % 2 ? 'o' : 'e') ? i : 0);
        }
    }
    return ok();
}
