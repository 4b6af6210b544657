// Processes that run one file each run their own bytes, whatever the others have made of theirs.
#include "check.h"

enum { CHILDREN = 8 };

// Two pages. The function starts at the end of the first, and has its constant in the second.
extern unsigned char first_page[], function[], constant[];
__asm__(".text; .balign 4096\n"
        "first_page: .skip 4093, 0x90\n"
        "function: nop; nop; nop\n"
        "constant: mov $1, %eax; ret\n"
        ".balign 4096");

static int child(int number) {
    if (number % 3 != 2) return run(function) != 1;
    CHECK(mprotect(first_page, 2 * PAGE, PROT_READ | PROT_WRITE) == 0);
    write_constant(constant, number);
    CHECK(mprotect(first_page, 2 * PAGE, PROT_READ | PROT_EXEC) == 0);
    return run(function) != number;
}

int main(int count, char **words) {
    if (count > 1) return child(words[1][0] - 'a');
    for (int number = 0; number < 2 * CHILDREN; number++) {
        char word[] = {(char)('a' + number), 0};
        int status;
        if (fork() == 0) _exit(number < CHILDREN ? child(number) : execl("/proc/self/exe", words[0], word, NULL));
        CHECK(wait(&status) > 0 && status == 0);
    }
    return ok();
}
