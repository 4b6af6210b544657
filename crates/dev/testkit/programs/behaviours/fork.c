// A child has its own copy of memory and of code.
#include "check.h"

int main(void) {
    unsigned char *code = map_page(PROT_READ | PROT_WRITE | PROT_EXEC);
    write_constant(code, 1);
    CHECK(run(code) == 1);
    for (int i = 2; i < 5; i++) {
        pid_t child = fork();
        if (child == 0) {
            write_constant(code, i);
            _exit(fork() == 0 ? 0 : run(code));
        }
        CHECK(status_of(child) == i && run(code) == 1);
    }
    return ok();
}
