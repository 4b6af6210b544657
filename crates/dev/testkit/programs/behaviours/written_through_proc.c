// Code that may not be written changes all the same: through /proc, and by being discarded.
#include "check.h"

#include <fcntl.h>

int main(void) {
    unsigned char *code = map_page(PROT_READ | PROT_WRITE), original[PAGE] = {0};
    write_constant(code, 1);
    CHECK(mprotect(code, PAGE, PROT_READ | PROT_EXEC) == 0 && run(code) == 1);
    pid_t child = fork();
    if (child == 0)
        _exit(run(code) != 1 || pwrite(creat("/proc/self/mem", 0), "\7", 1, (off_t)(uintptr_t)code + 1) != 1 || run(code) != 7);
    CHECK(status_of(child) == 0);
    int memory = open("/proc/self/mem", O_RDWR), file = memfd_create("code", 0);
    for (char value = 10; value < 14; value++)
        CHECK(pwrite(memory, &value, 1, (off_t)(uintptr_t)code + 1) == 1 && run(code) == value);
    CHECK(lseek(memory, (off_t)(uintptr_t)code + 1, SEEK_SET) > 0 && write(memory, "\3", 1) == 1 && run(code) == 3);

    write_constant(original, 4);
    CHECK(write(file, original, PAGE) == PAGE);
    code = mmap(NULL, PAGE, PROT_READ | PROT_EXEC, MAP_PRIVATE, file, 0);
    CHECK(code != MAP_FAILED && run(code) == 4);
    CHECK(pwrite(memory, "\5", 1, (off_t)(uintptr_t)code + 1) == 1 && run(code) == 5);
    CHECK(madvise(code, PAGE, MADV_DONTNEED) == 0 && run(code) == 4);
    return ok();
}
