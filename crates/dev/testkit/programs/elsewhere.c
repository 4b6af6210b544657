/* Runs code that no readable file is mapped for. As a LIBRARY it is that code. The first argument says how:
 * `memfd` and `closed` load the library from a memfd that stays open or does not, `deleted` from a file that is then
 * deleted, and `moved` and `copied` run the program's own code from a copy, anonymous or in a memfd.
 * The second is a count of millions of steps. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <unistd.h>

static volatile unsigned long sink;

__attribute__((noipa)) void leaf(long millions) {
    for (long step = 0; step < millions * 1000000; step++) sink += (unsigned long)step;
}

__attribute__((noipa)) void entry(long millions) {
    leaf(millions);
    sink++;
}

#ifndef LIBRARY
extern char _init[], etext[];

static void move_text(int is_anonymous) {
    char *text = _init - (unsigned long)_init % 4096;
    size_t size = ((unsigned long)etext - (unsigned long)text + 4095) & ~4095ul;
    if (!is_anonymous) {
        int file = memfd_create("text", 0);
        if (write(file, text, size) > 0) mmap(text, size, PROT_READ | PROT_EXEC, MAP_PRIVATE | MAP_FIXED, file, 0);
        return;
    }
    char *copy = mmap(NULL, size, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    memcpy(copy, text, size);
    mremap(copy, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, text);
    mprotect(text, size, PROT_READ | PROT_EXEC);
}

static void *load(const char *how) {
    char path[64] = "./unpacked";
    int is_file = !strcmp(how, "deleted"), library = open("library.so", O_RDONLY);
    int copy = is_file ? open(path, O_WRONLY | O_CREAT, 0700) : memfd_create("library", 0);
    while (sendfile(copy, library, NULL, 1 << 20) > 0) continue;
    if (!is_file) snprintf(path, sizeof path, "/proc/self/fd/%d", copy);
    void *handle = dlopen(path, RTLD_NOW);
    if (is_file) unlink(path);
    if (strcmp(how, "memfd")) close(copy);
    return dlsym(handle, "entry");
}

int main(int count, char **arguments) {
    if (count < 3) return 2;
    void (*run)(long) = entry;
    if (strcmp(arguments[1], "moved") && strcmp(arguments[1], "copied"))
        *(void **)&run = load(arguments[1]);
    else
        move_text(!strcmp(arguments[1], "moved"));
    puts("ready");
    fflush(stdout);
    run(atol(arguments[2]));
    return 0;
}
#endif
