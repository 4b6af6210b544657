// Code that is written through one mapping runs through another.
#include "check.h"

int main(void) {
    int file = memfd_create("code", 0);
    CHECK(ftruncate(file, PAGE) == 0);
    unsigned char *written = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    unsigned char *code = mmap(NULL, PAGE, PROT_READ | PROT_EXEC, MAP_SHARED, file, 0);
    for (int i = 0; i < 50; i++) {
        write_constant(written, i);
        CHECK(run(code) == i);
    }
    return ok();
}
