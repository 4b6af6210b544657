// Runs generated code that a protection key keeps it from reading. It prints "none" on a CPU with no keys.
#include "../behaviours/check.h"

int main(void) {
    int key = pkey_alloc(0, 0), all = PROT_READ | PROT_WRITE | PROT_EXEC;
    if (key < 0) return puts("none") < 0;
    unsigned char *code = map_page(all);
    CHECK(pkey_mprotect(code, PAGE, all, key) == 0);
    for (int value = 1; value <= 3; value++) {
        pkey_set(key, 0);
        write_constant(code, value);
        pkey_set(key, PKEY_DISABLE_ACCESS);
        CHECK(run(code) == value);
    }
    return ok();
}
