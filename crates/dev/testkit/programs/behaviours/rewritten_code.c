// Code in writable memory is what it was last written to be.
#include "check.h"

int main(void) {
    unsigned char *code = map_page(PROT_READ | PROT_WRITE | PROT_EXEC);
    for (int i = 0; i < 300; i++) {
        write_constant(code + i % 7, i);
        CHECK(run(code + i % 7) == i && run(code + i % 7) == i);
    }
    // movb $9, 3(%rip); jmp .+2; mov $1, %eax; ret
    const unsigned char patcher[] = {0xc6, 0x05, 3, 0, 0, 0, 9, 0xeb, 0, 0xb8, 1, 0, 0, 0, 0xc3};
    memcpy(code, patcher, sizeof patcher);
    CHECK(run(code) == 9);
    return ok();
}
